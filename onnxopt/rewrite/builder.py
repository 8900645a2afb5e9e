"""What a rule builds its patch with. Nothing here touches the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from onnxopt.graph.cut import cut_out
from onnxopt.graph.edits import unhook
from onnxopt.graph.marks import LIKE
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import STANDARD_DOMAINS, Signature, signature, upstream
from onnxopt.graph.nodes import kind as kind_of
from onnxopt.graph.shapes.inference import infer
from onnxopt.graph.values import Array, is_tensor, new_constant, numpy_dtype
from onnxopt.options import Options
from onnxopt.rewrite.journal import Journal, place_of
from onnxopt.rewrite.patch import Patch
from onnxopt.target import Target

# Runs a model that has no inputs. None means that the runtime could not.
Evaluator: TypeAlias = Callable[[onnx.ModelProto], list[Any] | None]
# An array becomes a constant as it is. Plain numbers get the type that the op asks for in that place.
Input: TypeAlias = Value | Array | float | Sequence[float] | None


class Unavailable(Exception):
    """A rule asked for an op that the model's opset, or the target, does not have."""


@dataclass(frozen=True)
class Context:
    """What all rules of a run share."""

    model: Model
    options: Options
    evaluator: Evaluator
    journal: Journal = field(default_factory=Journal)
    # Lasts for one sweep over one graph, for rules that remember what they have seen.
    memo: dict[Any, Any] = field(default_factory=dict)


class Builder:
    """Makes the nodes and constants of one patch. Rules get it as their first argument, `g`."""

    def __init__(self, context: Context, graph: Graph, root: Node | None, inner: Iterable[Node] = ()) -> None:
        self.model, self.options, self.memo = context.model, context.options, context.memo
        self.graph = graph
        self.tell = context.journal.tell
        self._evaluator = context.evaluator
        self._root = root
        self._consumed = list(inner)
        self._nodes: list[Node] = []

    @property
    def opset(self) -> int:
        return self.model.opset

    @property
    def nodes(self) -> Sequence[Node]:
        """The nodes that have been made so far, in order."""
        return self._nodes

    @property
    def target(self) -> Target:
        return self.options.target_spec

    @property
    def place(self) -> str:
        """The name under which the journal lists what happens here."""
        return place_of(self.graph, self._root)

    def has(self, kind: str) -> bool:
        """Whether `op` can make this kind of node. Outside ONNX's own domains, any name is taken on trust."""
        domain, _, op_type = kind.rpartition(".")
        version = self.model.ir.opset_imports.get(domain)
        is_defined = domain not in STANDARD_DOMAINS or signature(domain, op_type, version) is not None
        return is_defined and self.target.allows(kind)

    def op(self, kind: str, *inputs: Input, like: Node | None = None, **operands: Any) -> Value:
        """The result of a new node, with its type and dims inferred.

        Each keyword becomes an attribute or an input, whichever this opset wants; None leaves it out.
        The other attributes, and the name, are those of `like`.
        """
        return self.node(kind, *inputs, like=like, outputs=1, **operands).outputs[0]

    def node(
        self, kind: str, *inputs: Input, like: Node | None = None, outputs: int | None = None, **operands: Any
    ) -> Node:
        """As `op`, for a node with several outputs."""
        if not self.has(kind) and kind_of(like) != kind:
            raise Unavailable(f"it needs {kind}, which the target does not have at opset {self.opset}")
        domain, _, op_type = kind.rpartition(".")
        version = self.model.ir.opset_imports.get(domain, 1)
        known = signature(domain, op_type, version)
        given = list(inputs)
        attributes = dict(like.attributes) if like is not None else {}
        for name, setting in operands.items():
            if known is not None and name in known.inputs:
                index = known.inputs.index(name)
                given += [None] * (index + 1 - len(given))
                given[index] = setting
                continue
            name = (known and known.attribute_name(name)) or name
            attributes.pop(name, None)
            if setting is not None:
                attributes[name] = _attribute(name, setting, known)
        while given and given[-1] is None:
            given.pop()
        count = outputs or (len(like.outputs) if like is not None else 1)
        values = [_value(given, index, known) for index in range(len(given))]
        if known is not None:
            _require_fit(known, values, attributes)
        node = Node(domain, op_type, values, attributes, num_outputs=count, version=version)
        if like is not None:
            LIKE.set(node, like)
        return self.adopt(node)

    def adopt(self, node: Node) -> Node:
        """Take charge of a node that was made by hand."""
        self._nodes.append(node)
        infer(node)
        return node

    def constant(self, array: Array) -> Value:
        return new_constant(np.asarray(array))

    def evaluate(self, *values: Value) -> list[Any] | None:
        """Have the runtime compute values that depend on constants alone."""
        cut = cut_out(self.model, upstream(values, lambda _: True), values)
        return None if cut.inputs else self._evaluator(cut.proto)

    def consume(self, *nodes: Node) -> None:
        """Demand that these nodes vanish too, as the inner nodes of the pattern must."""
        self._consumed += nodes

    def replace(self, *results: Value | None, note: str = "") -> Patch:
        """The patch in which `results` stand for the outputs of the matched node."""
        assert self._root is not None
        self.consume(self._root)
        pairs = zip(self._root.outputs, results, strict=False)
        return self.replace_values({old: new for old, new in pairs if new is not None}, note=note)

    def replace_values(
        self, replacements: Mapping[Value, Value], *, unread: Sequence[Value] = (), note: str = ""
    ) -> Patch:
        """The patch in which each value stands for an equal one, anywhere in this graph."""
        nodes = upstream(replacements.values(), lambda node: node.graph is None)
        return Patch(self.graph, nodes, dict(replacements), list(self._consumed), list(unread), note)

    def release(self) -> None:
        """Unhook the nodes that did not make it into the graph from the values that they read."""
        for node in self._nodes:
            if node.graph is None:
                unhook(node)


def _require_fit(known: Signature, inputs: Sequence[Value | None], attributes: Iterable[str]) -> None:
    for index, value in enumerate(inputs):
        dtype = value.dtype if value is not None and is_tensor(value) else None
        if dtype is not None and not known.admits(known.input_type(index), dtype):
            raise Unavailable(f"{known.schema.name} does not take {dtype.name.lower()} at this opset")
    for index, name in known.required_inputs.items():
        if index >= len(inputs) or inputs[index] is None:
            raise Unavailable(f"{known.schema.name} needs its input {name} at this opset")
    if unknown := [name for name in attributes if name not in known.attribute_types]:
        raise Unavailable(f"{known.schema.name} has no {unknown[0]} at this opset")


def _attribute(name: str, setting: Any, known: Signature | None) -> ir.Attr:
    wanted = known.attribute_types.get(name) if known is not None else None
    if wanted == ir.AttributeType.TENSOR:
        setting = ir.tensor(setting)
    elif isinstance(setting, np.ndarray | np.generic | list | tuple | range):
        setting = np.asarray(setting).tolist()
    return ir.convenience.convert_attribute(name, setting, wanted)


def _value(given: Sequence[Input], index: int, known: Signature | None) -> Value | None:
    item = given[index]
    if item is None or isinstance(item, Value):
        return item
    if isinstance(item, np.ndarray | np.generic):
        return new_constant(np.asarray(item))
    assert known is not None, "an op without a schema takes arrays, not plain numbers"
    for place, peer in enumerate(given):
        if known.input_type(place) == known.input_type(index) and isinstance(peer, Value):
            return new_constant(np.array(item, numpy_dtype(peer)))
    array = np.array(item)
    is_real = known.input_type(index) == "tensor(float)" or (array.size and array.dtype.kind == "f")
    return new_constant(array.astype(np.float32 if is_real else np.int64))
