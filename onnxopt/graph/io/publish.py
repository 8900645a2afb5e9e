"""Moving finished files into place. Whenever the process dies, OUT is a whole model with its own weights."""

from __future__ import annotations

import itertools
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from onnxopt.errors import BadInput
from onnxopt.graph.io.source import Source


def check_writable(path: Path) -> None:
    """Fail before the work, and not after it."""
    try:
        if path.exists() and not path.is_file():
            what = "a folder" if path.is_dir() else "a pipe or a device"
            raise BadInput(f"Cannot write {path}: it is {what}. Give the name of a file.")
        if path.exists() and not os.access(path, os.W_OK):
            raise BadInput(f"Cannot write {path}: it is read-only. Make it writable, or give another path.")
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise BadInput(
            f"Cannot write {path.name} into the folder {path.parent}: {error.strerror}. Give another path."
        ) from None


@dataclass(frozen=True)
class Destination:
    model: Path
    data: Path
    # Whether OUT takes the place of IN, which could not be made again.
    is_in_place: bool

    @classmethod
    def of(cls, path: Path, source: Source, *, has_data: bool) -> Destination:
        inputs = source.contents.files
        given = source.given if isinstance(source.given, Path) else None
        entry, target = _entry(path), Path(os.path.realpath(path))
        is_in_place = given is not None and entry in (_entry(given), given.resolve())
        if target in inputs and target != (given and given.resolve()):
            raise BadInput(f"Cannot write {path}: it holds the weights of the input. Give another path.")
        # A link is written through. But one to the input may lead into a cache that others share,
        # and a data file cannot lie both beside a link and beside its target. Such a link is replaced.
        if target not in inputs and (not has_data or target.parent == entry.parent):
            entry = target
        names = (f"{entry.name}{f'.{n}' if n else ''}.data" for n in itertools.count())
        free = (data for data in map(entry.with_name, names) if is_in_place or data.resolve() not in inputs)
        return cls(entry, next(data for data in free if not data.is_dir()), is_in_place)

    def publish(self, staged: Path) -> int:
        """Returns the size of the model."""
        size = self._prepare(staged)
        staged.replace(self.model)
        return size

    def publish_pair(self, staged_data: Path, stage_model: Callable[[str], Path]) -> int:
        """`stage_model` writes a model that looks for its data under a given name.

        Only one file can be renamed at a time. So an earlier data file is not replaced until OUT has stopped
        using it: in between, OUT is the new model with its data under a spare name.
        """
        staged = stage_model(self.data.name)
        size = self._prepare(staged_data) + self._prepare(staged)
        if not os.path.lexists(self.data):
            self._switch(staged, staged_data, self.data)
            return size
        spare = self.data.with_name(f"onnxopt-{secrets.token_hex(4)}.data")
        interim, twin = stage_model(spare.name), staged_data.with_name("twin")
        self._prepare(interim)
        try:
            twin.hardlink_to(staged_data)
        except OSError:  # Not every file system has hard links.
            self._prepare(shutil.copyfile(staged_data, twin))
        self._switch(interim, twin, spare)
        staged_data.replace(self.data)
        staged.replace(self.model)
        spare.unlink()
        return size

    def _switch(self, staged: Path, staged_data: Path, unused_name: Path) -> None:
        try:
            staged_data.replace(unused_name)
            staged.replace(self.model)
        finally:
            if staged.exists():
                unused_name.unlink(missing_ok=True)

    def _prepare(self, staged: Path) -> int:
        if self.is_in_place:
            with staged.open("ab") as file:
                os.fsync(file.fileno())
        if self.model.exists():
            shutil.copymode(self.model, staged)
        return staged.stat().st_size


def _entry(path: Path) -> Path:
    """The path with the links among its folders followed, but not the last one."""
    return path.absolute().parent.resolve() / path.name
