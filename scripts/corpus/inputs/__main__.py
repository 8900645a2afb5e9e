"""Writes the inputs of the models that are named. Runs in the data environment."""

import pkgutil
from pathlib import Path

import numpy as np

from scripts.corpus.inputs import Draw
from scripts.corpus.steps import for_each_named_model
from scripts.files import whole
from scripts.manifest import Model, Shapes

SAMPLES_IN_A_SET = 8


def write_inputs(model: Model) -> None:
    make = pkgutil.resolve_name(f"{__package__}.{model.inputs}")

    def save(path: Path, shapes: Shapes, heldout: bool, seed: int) -> None:
        with whole(path) as draft:
            np.savez(draft, **make(Draw(model, shapes, heldout=heldout, seed=seed)))

    for path, shapes in (model.sample, model.shapes), (model.other_sample, model.other_shapes):
        if not path.exists():
            save(path, shapes, heldout=True, seed=SAMPLES_IN_A_SET)
    for folder, heldout in (model.calibration, False), (model.heldout, True):
        if not folder.exists():
            with whole(folder) as draft:
                for seed in range(SAMPLES_IN_A_SET):
                    save(draft / f"{seed}.npz", model.shapes, heldout, seed)


if __name__ == "__main__":
    for_each_named_model(write_inputs)
