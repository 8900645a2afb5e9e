"""Writes samples to the corpus's files."""

import pkgutil
from pathlib import Path

import numpy as np

from scripts.corpus.inputs import Draw
from scripts.files import whole
from scripts.manifest import Model, Shapes

SAMPLES_IN_A_SET = 8


def write_sample(path: Path, model: Model, maker: str, shapes: Shapes) -> None:
    """A held-out sample that is in no set, unless it is there already."""
    if not path.exists():
        _save(path, maker, Draw(model, shapes, heldout=True, seed=SAMPLES_IN_A_SET))


def write_set(
    folder: Path, model: Model, maker: str, shapes: Shapes, *, heldout: bool, count: int = SAMPLES_IN_A_SET
) -> None:
    if not folder.exists():
        with whole(folder) as draft:
            for seed in range(count):
                _save(draft / f"{seed}.npz", maker, Draw(model, shapes, heldout=heldout, seed=seed))


def _save(path: Path, maker: str, draw: Draw) -> None:
    with whole(path) as draft:
        np.savez(draft, **pkgutil.resolve_name(f"{__package__}.{maker}")(draw))
