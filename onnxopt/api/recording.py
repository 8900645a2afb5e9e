"""`onnxopt.record`."""

from __future__ import annotations

import contextlib
import json
import math
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from onnxopt.errors import BadInput
from onnxopt.inputs.recorded import RecordedModel
from onnxopt.options import StrPath
from onnxopt.recorder.hooks import Hook
from onnxopt.recorder.settings import MOST_MEGABYTES, MOST_SAMPLES, Settings
from onnxopt.text import counted

_WHY_NOTHING = {
    "started": "No Python process took part. The program may not be in Python, may clear its environment, "
    "run in a container, or start Python with -E, -I or -S.",
    "imported": "The program did not import onnxruntime. It may use another runtime, or reach ONNX Runtime "
    "from native code, as onnxruntime-genai does.",
    "model": "The program imported onnxruntime, but ran no model.",
}


@dataclass
class Recording:
    """What was recorded. It is filled in when the recording ends, and `str` gives it in words."""

    folder: Path
    models: list[RecordedModel] = field(default_factory=list)
    # What could not be recorded or, if nothing was, why that may be.
    problems: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        if not self.models:
            return ["Nothing was recorded.", *self.problems]
        return [
            f"Recorded {counted(len(self.models), 'model')} in {self.folder}. "
            "The samples hold the program's data, so share them only as you would that.",
            *(
                f"  {each.folder}: {counted(each.samples, 'sample')} from {counted(each.runs, 'run')}, "
                f"{each.bytes / 1e6:.1f} MB, of {each.model or 'a model in memory'}"
                for each in self.models
            ),
            *(f"Not recorded: {problem}" for problem in self.problems),
            f"To use them: onnxopt optimize IN OUT --sample {self.folder}",
        ]

    def __str__(self) -> str:
        return "\n".join(self.lines())


@contextlib.contextmanager
def record(
    folder: StrPath, *, max_samples: int = MOST_SAMPLES, max_megabytes: float = MOST_MEGABYTES
) -> Iterator[Recording]:
    """Keep inputs of each model that ONNX Runtime runs within the block, here or in a new Python process.

    The limits are for each model.
    """
    with open_recording(folder, max_samples, max_megabytes) as (recording, settings):
        variables = settings.environment(os.environ)
        earlier = {name: os.environ[name] for name in variables if name in os.environ}
        hook = Hook(settings)
        os.environ.update(variables)
        try:
            yield recording
        finally:
            hook.stop()
            for name in variables:
                os.environ.pop(name, None)
            os.environ.update(earlier)


@contextlib.contextmanager
def open_recording(
    folder: StrPath, max_samples: int, max_megabytes: float
) -> Iterator[tuple[Recording, Settings]]:
    """The settings for the processes that record, and the Recording that their log will fill in."""
    if max_samples < 1:
        raise BadInput(f"--max-samples must be at least 1, not {max_samples}.")
    if not 0 < max_megabytes < math.inf:
        raise BadInput(f"--max-megabytes takes a number above 0, not {max_megabytes}.")
    recording = Recording(Path(folder))
    try:
        recording.folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BadInput(
            f"Cannot write samples into {folder}: {error.strerror}. Give another folder."
        ) from None
    root = recording.folder.absolute()
    with tempfile.TemporaryDirectory(prefix="onnxopt-", ignore_cleanup_errors=True) as scratch:
        (log := Path(scratch, "log")).touch()
        try:
            yield recording, Settings(str(root), max_samples, int(max_megabytes * 1e6), str(log))
        finally:
            _fill_in(recording, log)


def _fill_in(recording: Recording, log: Path) -> None:
    details: dict[str, dict[str, None]] = {}
    # The last line is empty, unless a process was killed while it wrote that.
    for line in log.read_text(encoding="utf-8").split("\n")[:-1]:
        event, detail = json.loads(line)
        details.setdefault(event, {})[detail] = None
    recording.problems += details.get("problem", ())
    for folder in details.get("model", ()):
        try:
            model = RecordedModel.read(recording.folder / Path(folder).name)
        except BadInput as error:
            recording.problems.append(str(error))
            continue
        if model.samples:
            recording.models.append(model)
    if not (recording.models or recording.problems):
        reasons = (why for event, why in _WHY_NOTHING.items() if event not in details)
        recording.problems.append(next(reasons, "Every run of a model failed."))
