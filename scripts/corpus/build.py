"""The steps that make the models' files, each in the environment that it needs."""

import shutil
import subprocess

from scripts.environments import module_command
from scripts.files import ROOT, whole
from scripts.manifest import Model, models
from scripts.sizes import resized

# Other models' files that a kind of input is made with: the voice of all speech, and a tokenizer.
LENDERS = {"speech": "piper", "text": "minilm"}


def build(wanted: list[Model]) -> list[str]:
    """Make whichever of the models' files are missing. Returns the names of those that could not be made."""
    missing = [model for model in wanted if not model.is_built]
    makers = {model.inputs.partition(".")[0] for model in missing}
    lenders = [models()[name] for maker, name in LENDERS.items() if maker in makers]
    _step("data", "download", [model for model in missing + lenders if not model.is_downloaded])

    absent = [model for model in missing if model.is_downloaded and not model.path.exists()]
    for model in _exported_in(None, absent):
        with whole(model.path) as draft:
            shutil.copyfile(model.downloaded(".onnx"), draft)
    for model in _exported_in("keras", absent):  # one at a time, as an export changes tf2onnx's state
        _step("keras", "export", [model])
    for environment in "torch", "optimum":
        _step(environment, "export", _exported_in(environment, absent))
    # A decoder's inputs come from running it, while the zoo's weights are scaled on their inputs.
    _step("data", "inputs", [model for model in missing if not model.has_inputs])
    _step("zoo", "export", _exported_in("zoo", absent))
    return [model.name for model in missing if not model.is_built]


def build_resized(wanted: list[Model], size: str) -> None:
    """Make the missing inputs at one of the sizes of scripts/sizes.py, for the models that take it."""
    missing = [
        model.name for model in wanted if (inputs := resized(model, size)) and not inputs.sample.exists()
    ]
    if missing:
        command = module_command("data", "scripts.corpus.inputs.resized", size, *missing)
        subprocess.run(command, cwd=ROOT, check=True)


def _exported_in(environment: str | None, candidates: list[Model]) -> list[Model]:
    return [model for model in candidates if (model.export and model.export.split(".")[0]) == environment]


def _step(environment: str, step: str, chosen: list[Model]) -> None:
    if chosen:
        names = [model.name for model in chosen]
        subprocess.run(module_command(environment, f"scripts.corpus.{step}", *names), cwd=ROOT, check=False)
