"""Writes the inputs of the models that are named. Runs in the data environment."""

from scripts.corpus.inputs.writing import write_sample, write_set
from scripts.corpus.steps import for_each_named_model
from scripts.manifest import Model


def write_inputs(model: Model) -> None:
    write_sample(model.sample, model, model.inputs, model.shapes)
    write_sample(model.other_sample, model, model.inputs, model.other_shapes)
    write_set(model.calibration, model, model.inputs, model.shapes, heldout=False)
    write_set(model.heldout, model, model.inputs, model.shapes, heldout=True)


for_each_named_model(write_inputs)
