"""A folder of models and other files, and its copy."""

from __future__ import annotations

import filecmp
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from onnxopt.errors import BadInput
from onnxopt.graph.io.source import data_files


class Folder:
    """A folder of models, and the folder that their results go to.

    `output` is None where nothing is to be written. Paths are from the root.
    """

    def __init__(self, root: Path, output: Path | None) -> None:
        if not root.is_dir():
            raise BadInput(f"{root} is no folder. Give a folder that holds .onnx files.")
        if output is not None and output.exists() and not output.is_dir():
            raise BadInput(f"IN is a folder, and {output} is a file. Give a folder to write to.")
        self.root, self._output = root, output
        self._is_in_place = output is not None and output.resolve() == root.resolve()
        self._files = list(self._walk(Path()))
        self.models = [path for path in self._files if path.suffix.lower() == ".onnx"]
        if not self.models:
            raise BadInput(f"There is no .onnx file under {root}.")
        self._weights = {model: self._data_files(model) for model in self.models}
        # The Hugging Face cache links every file of a repository into one folder of blobs.
        self._blobs = {
            (root / model).resolve().parent for model in self.models if (root / model).is_symlink()
        }
        if output is not None and not self._is_in_place:
            inputs = {(root / path).parent.resolve() / path.name for path in self._files}
            for path in self._files:
                if (output / path).parent.resolve() / path.name in inputs:
                    raise BadInput(
                        f"Writing {output / path} would overwrite a file of IN. Give another folder."
                    )

    def _walk(self, below: Path) -> Iterator[Path]:
        """The files and links, but for those of git and those of an earlier output."""
        for path in sorted((self.root / below).iterdir()):
            if path.name == ".git" or (self._output and path.resolve() == self._output.resolve()):
                continue
            if path.is_symlink() or path.is_file():
                yield below / path.name
            elif path.is_dir():
                yield from self._walk(below / path.name)

    def _data_files(self, model: Path) -> list[Path]:
        named = {os.path.normpath(file) for file in data_files(self.root / model)}
        return [path for path in self._files if os.path.normpath(self.root / path) in named] if named else []

    def place_for(self, path: Path) -> Path | None:
        """Where a file goes in the output. Its folder exists afterwards."""
        if self._output is None:
            return None
        try:
            (self._output / path).parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadInput(f"Cannot make {error.filename}: {error.strerror}. Give another folder.") from None
        return self._output / path

    def keep_original(self, model: Path) -> str:
        """Copy a model that was not optimized, unless that would replace a file. Returns what was done."""
        if self._output is None:
            return ""
        if os.path.lexists(self._output / model):
            return f"{self._output / model} is as it was."
        for file in self._weights[model]:
            if (self._output / file).exists() and not filecmp.cmp(
                self.root / file, self._output / file, False
            ):
                return f"It was not copied, as {self._output / file} holds other weights."
        for file in (*self._weights[model], model):
            self._copy(file)
        return "The original was copied in its place."

    def copy_other_files(self) -> list[Path]:
        """Copy all but the models and their weights, and return what that was."""
        if self._output is None or self._is_in_place:
            return []
        apart = {*self.models, *(file for files in self._weights.values() for file in files)}
        # A stray data file of IN must not take the place of one that was just written.
        in_use = {file for model in self.models for file in data_files(self._output / model)}
        others = [path for path in self._files if path not in apart and self._output / path not in in_use]
        for path in others:
            self._copy(path)
        return others

    def _copy(self, path: Path) -> None:
        """A link out of the folder stays a link, or a download could have any file of the user's copied."""
        source, destination = self.root / path, self.place_for(path)
        assert destination is not None
        target = Path(os.path.realpath(source))
        is_inside = target.is_relative_to(self.root.resolve())
        try:
            with tempfile.TemporaryDirectory(prefix=".onnxopt-", dir=destination.parent) as staging:
                staged = Path(staging, "copy")
                if target.is_file() and (is_inside or target.parent in self._blobs):
                    shutil.copyfile(source, staged)
                    staged.chmod(target.stat().st_mode & 0o777 | 0o200)
                else:
                    staged.symlink_to(
                        os.path.relpath(target, source.parent.resolve()) if is_inside else target
                    )
                staged.replace(destination)
        except OSError as error:
            raise BadInput(f"Cannot copy {source} to {destination}: {error.strerror}.") from None
