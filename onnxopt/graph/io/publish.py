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
from onnxopt.graph.io.source import Source, data_files
from onnxopt.recorder.locking import locked


def check_writable(path: Path) -> None:
    """Raise BadInput if the path cannot be written, so that a run fails before its work and not after."""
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
    # The files that IN was read from.
    inputs: frozenset[Path]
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
        return cls(entry, inputs, is_in_place)

    def publish(self, staged: Path) -> int:
        """Put a model of one file in place, and return its size."""
        size = self._prepare(staged)
        with locked(self.model.parent):
            staged.replace(self.model)
        return size

    def publish_pair(self, staged_data: Path, stage_model: Callable[[str], Path]) -> int:
        """Put a model and its data file in place, and return their size.

        `stage_model` writes a model that looks for its data under a given name.
        """
        size = self._prepare(staged_data)
        with locked(self.model.parent):
            data = self._data_file()
            staged = stage_model(data.name)
            size += self._prepare(staged)
            if os.path.lexists(data):
                self._replace_pair(staged, staged_data, data, stage_model)
            else:
                self._switch(staged, staged_data, data)
        return size

    def _data_file(self) -> Path:
        """The first of OUT.data, OUT.1.data and so on that is free, or that holds OUT's weights alone."""
        own = data_files(self.model) if self.model.is_file() else set()
        names = (f"{self.model.name}{f'.{n}' if n else ''}.data" for n in itertools.count())
        paths = map(self.model.with_name, names)
        return next(p for p in paths if not os.path.lexists(p) or (p in own and not self._is_shared(p)))

    def _is_shared(self, data: Path) -> bool:
        """Whether IN, or a model beside OUT such as a backup copy of it, reads this data file too."""
        if not data.is_file() or (not self.is_in_place and data.resolve() in self.inputs):
            return True
        beside = (
            p for p in data.parent.iterdir() if ".onnx" in p.name.lower() or p.suffix == self.model.suffix
        )
        models = (p for p in beside if p.is_file() and not p.name.endswith("data") and not self._is_out(p))
        return any(os.path.realpath(file) == os.path.realpath(data) for p in models for file in data_files(p))

    def _is_out(self, path: Path) -> bool:
        return path == self.model or path.resolve() == self.model

    def _replace_pair(
        self, staged: Path, staged_data: Path, data: Path, stage_model: Callable[[str], Path]
    ) -> None:
        """Replace a model and its data file, so that OUT is a whole model at every moment.

        Only one file can be renamed at a time. So the earlier data file is not replaced until OUT has
        stopped using it: in between, OUT is the new model with its data under a spare name.
        """
        spare = data.with_name(f"onnxopt-{secrets.token_hex(4)}.data")
        interim, twin = stage_model(spare.name), staged_data.with_name("twin")
        self._prepare(interim)
        try:
            twin.hardlink_to(staged_data)
        except OSError:  # Not every file system has hard links.
            self._prepare(shutil.copyfile(staged_data, twin))
        self._switch(interim, twin, spare)
        staged_data.replace(data)
        staged.replace(self.model)
        spare.unlink()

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


def publish_text(text: str, path: Path) -> None:
    """Write a file that appears whole. A link is written through."""
    destination = Destination(Path(os.path.realpath(path)), frozenset(), is_in_place=False)
    with tempfile.TemporaryDirectory(prefix=".onnxopt-", dir=destination.model.parent) as staging:
        staged = Path(staging, "text")
        staged.write_text(text, encoding="utf-8", errors="backslashreplace")
        destination.publish(staged)


def _entry(path: Path) -> Path:
    """The path with the links among its folders followed, but not the last one."""
    return path.absolute().parent.resolve() / path.name
