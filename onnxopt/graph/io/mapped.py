"""Weights that stay in their file. Only the pages that a rule looks at are in memory, while it looks."""

from __future__ import annotations

import errno
import mmap
import sys
import weakref
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from onnx_ir._core import TensorBase

from onnxopt.errors import BadInput
from onnxopt.graph.values import Array

_CHUNK = 8 * 2**20


def map_file(path: Path) -> mmap.mmap:
    """The mapping outlives the file's name, so OUT may take the place of IN."""
    try:
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        if error.errno == errno.EMFILE and _allow_more_files():
            return map_file(path)
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None


def _allow_more_files() -> bool:
    """Each mapping keeps its file open, and some exporters write one file for each weight."""
    if sys.platform == "win32":
        return False
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * soft if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted > soft


class MappedTensor(TensorBase):
    """A tensor whose data lies in a memory-mapped file.

    Unlike onnx-ir's ExternalTensor, it is serialized with its data, so a copy runs anywhere.
    """

    def __init__(self, file: mmap.mmap, like: ir.ExternalTensor) -> None:
        super().__init__(like.name, like.doc_string, like.metadata_props)
        self.raw, self._dtype, self._shape, self._offset = file, like.dtype, like.shape, like.offset or 0

    @property
    def dtype(self) -> ir.DataType:  # type: ignore[override]
        return self._dtype

    @property
    def shape(self) -> ir.Shape:  # type: ignore[override]
        return self._shape

    def numpy(self) -> Array:
        """A read-only view. It may be unaligned, which numpy allows for."""
        data = np.frombuffer(self.raw, np.uint8, self.nbytes, self._offset)
        weakref.finalize(data, self._release, self._offset, self._offset + self.nbytes).atexit = False
        if self.dtype.bitwidth < 8:
            return ir.PackedTensor(data, self.dtype, shape=self.shape).numpy()
        return data.view(self.dtype.numpy()).reshape(self.shape.numpy())

    def __array__(self, dtype: Any = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, stream: Any = None) -> Any:
        return self.numpy().__dlpack__(stream=stream)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()

    def tobytes(self) -> bytes:
        data = self.raw[self._offset : self._offset + self.nbytes]
        self._release(self._offset, self._offset + self.nbytes)
        return data

    def tofile(self, file: BinaryIO) -> None:
        end = self._offset + self.nbytes
        for start in range(self._offset, end, _CHUNK):
            file.write(memoryview(self.raw)[start : min(start + _CHUNK, end)])
            self._release(start, min(start + _CHUNK, end))

    def _release(self, start: int, end: int) -> None:
        """Give the pages back. They come in again if they are read again."""
        if sys.platform != "win32":
            start -= start % _CHUNK  # The system maps the pages round a read too.
            self.raw.madvise(mmap.MADV_DONTNEED, start, end - start)
