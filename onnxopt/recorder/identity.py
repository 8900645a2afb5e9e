"""Telling models apart by their contents."""

from __future__ import annotations

import hashlib
import io
import os
from pathlib import Path

_BLOCKS, _BLOCK_BYTES = 64, 2**16


def fingerprint(model: Path | bytes) -> str:
    """A hash of a model's size and of blocks from all over it. One of up to 4 MiB is hashed whole."""
    with model.open("rb") if isinstance(model, Path) else io.BytesIO(model) as file:
        size = file.seek(0, os.SEEK_END)
        digest = hashlib.sha256(str(size).encode())
        for index in range(_BLOCKS):
            file.seek(index * max(0, size - _BLOCK_BYTES) // (_BLOCKS - 1))
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:32]
