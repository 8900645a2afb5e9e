"""One model's folder of samples: a bounded, varied set, and how often each size occurred.

Runs fall into strata by the powers of two of their sizes, and by their switches. The strata share the room
evenly, so one prefill survives a thousand decoding steps. Within a stratum, reservoir sampling gives every
run the same chance. Several processes may record into one folder.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import random
import time
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .locking import locked
from .settings import Settings

WORKLOAD = "workload.json"
FORMAT_VERSION = 1
_MOST_SIZES = 1000
# A process can end without warning, so counts are saved once they grow by a tenth or are a second old.
_UNSAVED_SHARE, _UNSAVED_SECONDS = 0.1, 1.0

Arrays = dict[str, Any]


class Store:
    def __init__(self, settings: Settings, path: Path | None, fingerprint: str, threads: int | None) -> None:
        self._settings = settings
        self._head = {
            "format_version": FORMAT_VERSION,
            "model": path and str(path),
            "fingerprint": fingerprint,
            "threads": threads,
        }
        # The program's own random numbers must stay as they were.
        self._random = random.Random()
        # The runs since the last save, by their sizes and their stratum.
        self._unsaved: Counter[tuple[str, str]] = Counter()
        self._saved_at = time.monotonic()
        self._workload: dict[str, Any] = {}
        self.folder = self._claim(path, fingerprint)

    def _claim(self, path: Path | None, fingerprint: str) -> Path:
        """The folder named after the model's file or, if another model has that, after its hash too."""
        root, stem = Path(self._settings.folder), (path and path.stem.strip(".")) or "model"
        names = [stem] if path else []
        names += [f"{stem}-{fingerprint[:8]}", f"{stem}-{fingerprint}"]
        with locked(root):
            for folder in (root / name for name in names):
                if not folder.exists():
                    folder.mkdir()
                    self._write(folder, {"runs": 0, "sizes": [], "strata": {}, "samples": {}})
                    return folder
                # Another process may be updating it, under the folder's own lock, so it is only read here.
                self._workload = _read(folder)
                if self._workload.get("fingerprint") == fingerprint:
                    return folder
        raise FileExistsError(f"{folder} holds other files")

    def wants(self, arrays: Arrays) -> bool:
        """Whether the inputs of this run should be kept. It reads no file, as it is asked at every run."""
        if _bytes(arrays) > self._settings.most_bytes:
            raise ValueError("its inputs are larger than the limit on bytes")
        samples, stratum = self._workload["samples"], _stratum(arrays)
        counts = Counter(sample["stratum"] for sample in samples.values())
        if not self._is_over(samples, len(samples) + 1, _bytes(arrays)):
            return True
        if counts[stratum] + 1 < max(counts.values()):
            return True
        runs = self._workload["strata"].get(stratum, 0) + 1
        runs += sum(count for (_, each), count in self._unsaved.items() if each == stratum)
        if counts[stratum]:
            return bool(self._random.random() * runs < counts[stratum])
        # There are more strata than places, and each stratum gets one chance at a place.
        return runs == 1 and self._random.random() * (len(self._workload["strata"]) + 1) < len(samples)

    def add(self, arrays: Arrays, *, keep: bool) -> None:
        """Count a run that succeeded, and perhaps keep its inputs."""
        self._unsaved[_sizes(arrays), _stratum(arrays)] += 1
        if keep and not _holds(self._workload, digest := _digest(arrays)):
            with self._updating() as workload:
                if not _holds(workload, digest):
                    self._keep(workload, arrays, digest)
        elif (
            sum(self._unsaved.values()) > _UNSAVED_SHARE * self._workload["runs"]
            or time.monotonic() - self._saved_at > _UNSAVED_SECONDS
        ):
            self.save()

    def save(self) -> None:
        if self._unsaved:
            with self._updating():
                pass

    @contextlib.contextmanager
    def _updating(self) -> Iterator[dict[str, Any]]:
        """The workload as all processes left it, with our counts added. It is written back afterwards."""
        with locked(self.folder):
            workload = _read(self.folder) or self._workload
            before = set(workload["samples"])
            sizes = {json.dumps(size["shapes"]): size for size in workload["sizes"]}
            for (shapes, stratum), count in self._unsaved.items():
                workload["runs"] += count
                workload["strata"][stratum] = workload["strata"].get(stratum, 0) + count
                sizes.setdefault(shapes, {"shapes": json.loads(shapes), "runs": 0})["runs"] += count
            self._unsaved.clear()
            yield workload
            for size in sizes.values():
                size["samples"] = []
            for name, sample in workload["samples"].items():
                sizes[json.dumps(sample["shapes"])]["samples"].append(name)
            ranked = sorted(sizes.values(), key=lambda size: (not size["samples"], -size["runs"]))
            workload["sizes"] = ranked[: max(_MOST_SIZES, len(workload["samples"]))]
            self._write(self.folder, workload)
            for name in before - set(workload["samples"]):
                (self.folder / Path(name).name).unlink(missing_ok=True)

    def _keep(self, workload: dict[str, Any], arrays: Arrays, digest: str) -> None:
        samples, stratum = workload["samples"], _stratum(arrays)
        while samples and self._is_over(samples, len(samples) + 1, _bytes(arrays)):
            counts = Counter(sample["stratum"] for sample in samples.values())
            counts[stratum] += 1
            crowded = max(counts[sample["stratum"]] for sample in samples.values())
            del samples[
                self._random.choice([n for n, s in samples.items() if counts[s["stratum"]] == crowded])
            ]
        names = (f"{number:03}.npz" for number in itertools.count())
        name = next(name for name in names if not (self.folder / name).exists())
        with _replacing(self.folder / name) as draft:
            _save(draft, arrays)
        shapes = json.loads(_sizes(arrays))
        samples[name] = {"shapes": shapes, "stratum": stratum, "bytes": _bytes(arrays), "digest": digest}

    def _is_over(self, samples: dict[str, Any], count: int, more_bytes: int) -> bool:
        held = sum(sample["bytes"] for sample in samples.values())
        return count > self._settings.most_samples or held + more_bytes > self._settings.most_bytes

    def _write(self, folder: Path, workload: dict[str, Any]) -> None:
        self._workload, self._saved_at = {**self._head, **workload, **self._head}, time.monotonic()
        with _replacing(folder / WORKLOAD) as draft:
            draft.write_text(json.dumps(self._workload) + "\n", encoding="utf-8")


def _read(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / WORKLOAD).read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}


def _save(path: Path, arrays: Arrays) -> None:
    """As numpy.savez does, which cannot take an array that is named `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _holds(workload: dict[str, Any], digest: str) -> bool:
    return any(sample["digest"] == digest for sample in workload["samples"].values())


def _bytes(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


def _sizes(arrays: Arrays) -> str:
    return json.dumps({name: array.shape for name, array in arrays.items()})


def _stratum(arrays: Arrays) -> str:
    """A short name for the rough sizes of some inputs, and the settings of the switches among them."""
    rough = [
        (
            name,
            array.item()
            if array.size == 1 and array.dtype == bool
            else [n.bit_length() for n in array.shape],
        )
        for name, array in arrays.items()
    ]
    return hashlib.sha256(repr(rough).encode()).hexdigest()[:12]


def _digest(arrays: Arrays) -> str:
    digest = hashlib.sha256(_sizes(arrays).encode())
    for array in arrays.values():
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A hidden file that takes the place of `path` once it is whole."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
