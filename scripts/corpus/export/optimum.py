"""Decoders with a KV cache, as Optimum exports them."""

import shutil
from pathlib import Path

from optimum.exporters.onnx import main_export

from scripts.files import whole
from scripts.manifest import Model


def export(model: Model, path: Path, task: str, file: str) -> None:
    """Keep all that Optimum writes for `task`; `file` of it is the corpus's model."""
    shutil.rmtree(model.exported, ignore_errors=True)
    with whole(model.exported) as folder:
        main_export(str(model.downloads), folder, task=task, dtype="fp32", do_validation=False)
    path.hardlink_to(model.exported / file)
