"""What the steps of one optimization share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from onnxopt.graph.load import load
from onnxopt.graph.model import Model
from onnxopt.graph.source import Source
from onnxopt.options import Options
from onnxopt.rewrite import Rule
from onnxopt.runtime.process import Feed, Runtime
from onnxopt.runtime.reference import Reference
from onnxopt.runtime.samples import read_samples

# Is told what is being worked on, in a few words.
Progress: TypeAlias = Callable[[str], None]


@dataclass
class Job:
    source: Source
    options: Options
    rules: Sequence[Rule]
    runtime: Runtime
    # A folder for the models that are only run.
    scratch: Path
    progress: Progress

    def load(self) -> Model:
        """A fresh copy of the model, to rewrite."""
        return load(self.source, freeze_initializers=self.options.freeze_initializers, keep=self.options.keep)

    @functools.cached_property
    def reference(self) -> Reference:
        self.progress("Running the original")
        model = self.load()
        samples: dict[str, Feed] = read_samples(model, self.options.samples)
        return Reference(self.runtime, self.source, model, samples, self.options.shapes)
