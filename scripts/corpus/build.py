"""The steps that make one model's files, each in the environment that it needs."""

import shutil
import subprocess
import sys

from scripts.environments import module_command
from scripts.files import ROOT, whole
from scripts.manifest import Model, models


def build(model: Model) -> None:
    """Make whichever of the model's files are missing."""
    if not model.path.exists():
        _download(model)
        if model.export:
            environment, _ = model.export.split(".")
            _step(environment, "export", model)
        else:
            with whole(model.path) as draft:
                shutil.copyfile(model.downloaded(".onnx"), draft)
    if not model.has_inputs:
        _download(model)
        if model.inputs.startswith("speech."):
            _download(models()["piper"])  # the voice that speaks all the speech
        _step("data", "inputs", model)


def _download(model: Model) -> None:
    if not all((model.downloads / name).exists() for name in model.files):
        _step("data", "download", model)


def _step(environment: str, step: str, model: Model) -> None:
    print(f"{model.name}: {step}", file=sys.stderr)
    subprocess.run(module_command(environment, f"scripts.corpus.{step}", model.name), cwd=ROOT, check=True)
