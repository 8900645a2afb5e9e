"""SIZE NAME ...: writes the models' inputs at a size of scripts/sizes.py. Runs in the data environment."""

import sys

from scripts.corpus.inputs.writing import write_sample, write_set
from scripts.corpus.steps import for_each_named_model
from scripts.manifest import Model
from scripts.sizes import resized

# The sizes that a benchmark tunes for, with the number of samples to tune on. The others are only timed.
TUNING_SAMPLES = {"batch32": 2, "texts": 4}

size, *names = sys.argv[1:]


def write_resized(model: Model) -> None:
    inputs = resized(model, size)
    if count := TUNING_SAMPLES.get(size):
        write_set(inputs.calibration, model, inputs.maker, inputs.shapes, heldout=False, count=count)
    write_sample(inputs.sample, model, inputs.maker, inputs.shapes)


for_each_named_model(write_resized, names)
