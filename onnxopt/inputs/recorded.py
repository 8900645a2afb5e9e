"""Reading recordings: which samples are a model's own, and how many runs each one stands for."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxopt.errors import BadInput
from onnxopt.recorder.store import WORKLOAD
from onnxopt.text import some


@dataclass(frozen=True)
class RecordedModel:
    folder: Path
    # The path that the program loaded it from, or None if it was given as bytes.
    model: str | None
    fingerprint: str
    # None stands for ONNX Runtime's own choice.
    threads: int | None
    runs: int
    samples: int
    bytes: int

    @classmethod
    def read(cls, folder: Path) -> RecordedModel:
        with _workload_in(folder) as workload:
            sizes = [sample["bytes"] for sample in workload["samples"].values()]
            model, threads = workload["model"], workload["threads"]
            return cls(
                folder,
                model and str(model),
                str(workload["fingerprint"]),
                threads and int(threads),
                int(workload["runs"]),
                len(sizes),
                sum(sizes),
            )


@contextlib.contextmanager
def _workload_in(folder: Path) -> Iterator[Any]:
    """The contents of a workload.json. Whatever goes wrong in reading them is the file's fault."""
    try:
        yield json.loads((folder / WORKLOAD).read_bytes())
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInput(f"{folder / WORKLOAD} is damaged ({error!r}). Delete it, or record again.") from None


def runs_by_sample(folder: Path) -> dict[Path, float]:
    """How many of the recorded runs each sample in the folder stands for, or nothing if it is no recording.

    The runs of each size are divided among the samples that come nearest to that size.
    """
    if not (folder / WORKLOAD).is_file():
        return {}
    with _workload_in(folder) as workload:
        kept = {folder / name: sample["shapes"] for name, sample in workload["samples"].items()}
        kept = {file: shapes for file, shapes in kept.items() if file.exists()}
        if not kept:
            return {}
        points = _log_sizes([*kept.values(), *(size["shapes"] for size in workload["sizes"])])
        runs = np.zeros(len(kept))
        for size, point in zip(workload["sizes"], points[len(kept) :], strict=True):
            distances = np.abs(points[: len(kept)] - point).sum(axis=1)
            is_nearest = distances == distances.min()
            runs += is_nearest * max(0, int(size["runs"])) / is_nearest.sum()
        # Each sample was a run itself, whether or not that was counted before the program ended.
        return {file: max(1.0, float(count)) for file, count in zip(kept, runs, strict=True)}


def _log_sizes(sizes: Sequence[Mapping[str, Sequence[int]]]) -> np.ndarray[Any, Any]:
    """A row for each set of shapes, with the logarithm of each dim of each input."""
    dims = [{(name, i): dim for name, shape in each.items() for i, dim in enumerate(shape)} for each in sizes]
    axes = sorted({axis for each in dims for axis in each})
    return np.array([[math.log1p(each.get(axis, 0)) for axis in axes] for each in dims], float)


def samples_of(
    given: Path, stem: str | None, fingerprint: str, others: Collection[str] | None = None
) -> Path | None:
    """The part of `given` that is for one model: a subfolder, all of it, or None if it is all for others.

    A model is known by its contents and, once it has been exported again, by its file's name. `others` has
    the fingerprints of the models that it is optimized with, if it is one of a folder.
    """
    if not given.is_dir():
        return given
    recorded = [RecordedModel.read(file.parent) for file in sorted(given.glob(f"*/{WORKLOAD}"))]
    if same := [each for each in recorded if each.fingerprint == fingerprint]:
        own = max(same, key=lambda each: each.runs)
        return own.folder if own.samples else None
    free = [each for each in recorded if each.samples and each.fingerprint not in (others or ())]
    namesakes = [each.folder for each in free if each.model and Path(each.model).stem == stem]
    if len(namesakes) > 1:
        raise BadInput(
            f"{given} holds samples of several models named {stem}, and none is this very one. "
            f"Give --sample one of {some(list(map(str, namesakes)), 8)}."
        )
    if namesakes:
        return namesakes[0]
    if stem and (given / stem).is_dir() and not (given / stem / WORKLOAD).exists():
        return given / stem
    if others is None and len(recorded) == 1 == len(free):
        return free[0].folder
    return None if any(map(_is_for_one_model, given.iterdir())) and not _has_samples(given) else given


def _is_for_one_model(path: Path) -> bool:
    return path.is_dir() and ((path / WORKLOAD).exists() or _has_samples(path))


def _has_samples(folder: Path) -> bool:
    return any(p.suffix.lower() in (".npz", ".npy") or any(p.glob("input_*.pb")) for p in folder.iterdir())
