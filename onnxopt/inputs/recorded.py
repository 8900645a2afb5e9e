"""Finding a model's own samples in a folder that holds those of several, as `onnxopt record` writes it."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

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
        try:
            workload = json.loads((folder / WORKLOAD).read_bytes())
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
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise BadInput(
                f"{folder / WORKLOAD} is damaged ({error!r}). Delete it, or record again."
            ) from None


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
