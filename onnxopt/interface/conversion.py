"""What all conversions have in common."""

from __future__ import annotations

import abc
from typing import ClassVar

from onnx_ir import Graph, Value

from onnxopt.graph.marks import EXPOSED, KEPT
from onnxopt.graph.model import Model
from onnxopt.options import Options
from onnxopt.rewrite.journal import CONVERSIONS, Rewrite, records
from onnxopt.runtime.process import Feed


class Conversion(abc.ABC):
    """A change of interface, with what the check needs to compare the two sides of it."""

    # What the journal lists it under, in place of a rule.
    name: ClassVar[str]
    # Whether it only narrows how the original is used, so that the original's own trials must obey it.
    narrows: ClassVar[bool] = False

    def __init__(self, options: Options) -> None:
        self.options = options

    def apply(self, model: Model) -> Model:
        """Convert a freshly loaded model in place, and note the change for the journal. Raises BadInput."""
        old = list(model.nodes())
        before = dict(zip(old, records(old), strict=True))
        if note := self.convert(model):
            after = dict.fromkeys(model.nodes())
            removed = [record for node, record in before.items() if node not in after]
            added = records(node for node in after if node not in before)
            entry = Rewrite(f"{self.name}@graph", self.name, removed, added, note)
            CONVERSIONS.set(model.graph, [*(CONVERSIONS.get(model.graph) or ()), entry])
        return model

    @abc.abstractmethod
    def convert(self, model: Model) -> str:
        """Change the model, keeping its types and dims current. Returns what was changed, if anything."""

    @property
    def caveat(self) -> str:
        """What the summary must say of results that were given up, and so are not compared."""
        return ""

    def study(self, original: Model) -> None:  # noqa: B027
        """Learn what `sample` needs, without changing the model."""

    def sample(self, arrays: Feed) -> Feed:
        """A user's sample, which may be in the converted model's form, in the original's form."""
        return arrays

    def constrain(self, feed: Feed) -> Feed:
        """The nearest feed of the original that the converted model can express."""
        return feed

    def expected(self, feed: Feed, outputs: Feed) -> Feed:
        """The original's outputs on a feed, without the values that the user gives up."""
        return outputs

    def feed(self, feed: Feed) -> Feed:
        """A feed of the original, as the converted model takes it."""
        return feed

    def outputs(self, outputs: Feed) -> Feed:
        """The original's outputs, as the converted model should give them."""
        return outputs


def substitute_output(graph: Graph, old: Value, new: Value, inner_name: str) -> None:
    """Make `new` the output that `old` was, under its name. `old` goes on as an inner value."""
    name, old.name = old.name, inner_name
    new.name, new.type, new.shape, new.doc_string = name, new.type or old.type, old.shape, old.doc_string
    old.shape = None
    new.metadata_props.update(old.metadata_props)
    KEPT.move(old, new)
    EXPOSED.move(old, new)
    graph.outputs[:] = [new if output is old else output for output in graph.outputs]
