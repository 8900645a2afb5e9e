from __future__ import annotations

import abc
from typing import ClassVar

from onnxopt.graph.model import Model
from onnxopt.options import Options
from onnxopt.runtime.process import Feed


class Conversion(abc.ABC):
    """A change of interface, with what the check needs to compare the two sides of it."""

    # Whether it only narrows how the original is used, so that the original's own trials must obey it.
    narrows: ClassVar[bool] = False

    def __init__(self, options: Options) -> None:
        self.options = options

    @abc.abstractmethod
    def apply(self, model: Model) -> Model:
        """Convert a freshly loaded model, keeping its types and dims current, or raise BadInput."""

    def study(self, original: Model) -> None:  # noqa: B027
        """Learn what `sample` needs, without changing the model."""

    def sample(self, arrays: Feed) -> Feed:
        """A user's sample, which may be in the converted model's form, in the original's form."""
        return arrays

    def constrain(self, feed: Feed) -> Feed:
        """The nearest feed of the original that the converted model can express."""
        return feed

    def feed(self, feed: Feed) -> Feed:
        """A feed of the original, as the converted model takes it."""
        return feed

    def outputs(self, outputs: Feed) -> Feed:
        """The original's outputs, as the converted model should give them."""
        return outputs
