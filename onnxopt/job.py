"""What the steps of one optimization share."""

from __future__ import annotations

import functools
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from onnxopt.check.reference import Adapter, Reference
from onnxopt.graph.io.load import load
from onnxopt.graph.io.save import INLINE_LIMIT, write
from onnxopt.graph.io.source import Source
from onnxopt.graph.model import Model
from onnxopt.inputs.feeds import Request, check_given_shapes
from onnxopt.inputs.samples import Sample, notes_on, read_samples
from onnxopt.inputs.workload import Workload
from onnxopt.interface import conversions
from onnxopt.interface.conversion import Conversion
from onnxopt.options import Options
from onnxopt.rewrite import Rule
from onnxopt.rewrite.builder import Context
from onnxopt.rewrite.driver import Driver
from onnxopt.runtime.loading import runnable
from onnxopt.runtime.process import Feed, Runtime
from onnxopt.runtime.timer import Entrant, Timer

# Is told what is being worked on, in a few words.
Progress: TypeAlias = Callable[[str], None]
# A wrong rule shows on nearly any input, so more would only slow each run. Lossy conversions use all.
_SAMPLES_FOR_AN_EXACT_CHECK = 6


@dataclass
class Job:
    """One model and its options, with the runtime, the timer and the reference that all steps use."""

    source: Source
    options: Options
    rules: Sequence[Rule]
    runtime: Runtime
    # A folder for the models that are only run.
    scratch: Path
    progress: Progress = lambda _: None
    # Makes the timer, from the runtime and the threads.
    make_timer: Callable[[Runtime, int | None], Timer] = Timer
    # What the user should know about how the samples were read.
    sample_notes: Sequence[str] = ()
    # The runtime of the target's provider, unless that is the CPU's. It times, and checks once more.
    provider: Runtime | None = None

    @functools.cached_property
    def timer(self) -> Timer:
        return self.make_timer(self.provider or self.runtime, self.options.threads)

    @functools.cached_property
    def conversions(self) -> list[Conversion]:
        return conversions(self.options)

    def load(self) -> Model:
        """A fresh copy of the model as the user gave it."""
        model = load(
            self.source, freeze_initializers=self.options.freeze_initializers, keep=self.options.keep
        )
        if self.options.external_data is not None:
            model.external_data = self.options.external_data
        return model

    def converted(self, model: Model) -> Model:
        """The model with the interface that the user asked for."""
        return functools.reduce(lambda so_far, conversion: conversion.apply(so_far), self.conversions, model)

    def driver(self, model: Model, denied: Collection[str] = (), **settings: Any) -> Driver:
        return Driver(Context(model, self.options, self.runtime.evaluate), self.rules, denied, **settings)

    def on_disk(self, model: Model) -> Source:
        """The model in a scratch file, which is deleted when the returned object is."""
        folder = tempfile.mkdtemp(dir=self.scratch)
        file = Source(write(model, Path(folder, "model.onnx")))
        weakref.finalize(file, shutil.rmtree, folder, ignore_errors=True)
        return file

    def prepare(self, original: Model) -> None:
        """Read the samples, and run the original while it is loaded and unchanged. Raises BadInput."""
        # A conversion knows how to bridge the two interfaces only once it has been applied.
        if self.options.verify and not self.conversions:
            self.reference = self._reference_for(original)
        else:
            self._samples(original)

    def _samples(self, original: Model) -> dict[str, Sample]:
        """The user's samples. Raises BadInput if they, or the given shapes, do not fit the model."""
        for shapes in self.options.sizes:
            check_given_shapes(original, shapes)
        for conversion in self.conversions:
            conversion.study(original)
        steps = [conversion.sample for conversion in reversed(self.conversions)]
        samples = read_samples(original, self.options.samples, _chain(steps))
        self.sample_notes = notes_on(samples)
        return samples

    @functools.cached_property
    def reference(self) -> Reference:
        model = self.load()
        for conversion in self.conversions:
            model = conversion.apply(model) if conversion.narrows else model
        return self._reference_for(model)

    def _reference_for(self, model: Model) -> Reference:
        self.progress("Running the original")
        adapter = Adapter(
            _chain([conversion.constrain for conversion in self.conversions]),
            _chain([conversion.feed for conversion in self.conversions]),
            _chain([conversion.outputs for conversion in self.conversions]),
            lambda feed, outputs: _chain([functools.partial(c.expected, feed) for c in self.conversions])(
                outputs
            ),
        )
        is_exact_rewrite = bool(self.rules) and self.options.precision_spec.is_exact
        request = Request(
            self._samples(model),
            self.options.sizes,
            # With one row, nothing repeats, and --broadcast has nothing to save.
            needs_batch=bool(self.options.broadcast),
            most_samples=_SAMPLES_FOR_AN_EXACT_CHECK if is_exact_rewrite else None,
        )
        # Only our own exact rewrites are sure to keep the inner values.
        looks_inside = self.options.verify and is_exact_rewrite
        return Reference(self.runtime, self.original_file, model, request, adapter, looks_inside=looks_inside)

    @functools.cached_property
    def original_file(self) -> Source:
        """The original as a file. It is loaded several times, and a large proto is slow to serialize."""
        given, contents = self.source.given, self.source.contents
        if isinstance(given, Path) or contents.has_external_data or contents.stored_bytes >= INLINE_LIMIT:
            return self.source
        path = self.scratch / "original.onnx"
        path.write_bytes(given.SerializeToString())
        return Source(path)

    @functools.cached_property
    def workload(self) -> Workload:
        """The sizes to tune and time at. It has none if the original does not run."""
        reference = self.reference
        return Workload.of(
            reference.workload,
            reference.feed_of,
            lambda shapes: reference.sizes.axes.phase(shapes),
            keeps_every_size=len(self.options.sizes) > 1,
        )

    def entrants(self, result: Source) -> list[Entrant]:
        """The original and a result, each with its input at the workload's main size."""
        size = self.workload.main
        return [(runnable(self.original_file), size.trial.feed), (runnable(result), size.feed)]

    @functools.cached_property
    def original_peak_megabytes(self) -> float:
        return self.timer.peak_megabytes((runnable(self.original_file), self.workload.main.trial.feed))


def _chain(steps: Sequence[Callable[[Feed], Feed]]) -> Callable[[Feed], Feed]:
    return lambda feed: functools.reduce(lambda so_far, step: step(so_far), steps, feed)
