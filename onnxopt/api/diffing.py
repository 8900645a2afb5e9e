"""`onnxopt.diff`."""

from __future__ import annotations

import hashlib
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.api.arguments import ModelLike, source_of
from onnxopt.check.compare import relative_l2
from onnxopt.graph.io.load import load
from onnxopt.graph.model import Model
from onnxopt.graph.nodes import kind, operand
from onnxopt.graph.values import is_constant, is_float, name_of
from onnxopt.report.document import Document
from onnxopt.report.outline import Outline, weights


@dataclass(frozen=True)
class Item:
    name: str
    # What it is or, for one that changed, how.
    detail: str


@dataclass(frozen=True)
class Changes:
    removed: list[Item]
    added: list[Item]
    changed: list[Item]


@dataclass(frozen=True, kw_only=True)
class Diff(Document):
    a: Outline
    b: Outline
    # Whether nothing differs but the names of inner values, nodes and weights.
    same: bool
    # Inputs, outputs, opsets, metadata and local functions.
    interface: Changes
    weights: Changes
    nodes: Changes


def diff(a: ModelLike, b: ModelLike) -> Diff:
    """Compare the structure and the weights of two models, without running them."""
    sources = source_of(a), source_of(b)
    models = load(sources[0]), load(sources[1])
    outlines = [Outline.of(source, model) for source, model in zip(sources, models, strict=True)]
    interface = _compare(*map(_interface, outlines, models))
    matcher = _Matcher(*models)
    parts = interface, matcher.weights(), matcher.nodes()
    same = not any(part.removed or part.added or part.changed for part in parts)
    return Diff(a=outlines[0], b=outlines[1], same=same, interface=parts[0], weights=parts[1], nodes=parts[2])


def _interface(outline: Outline, model: Model) -> dict[str, str]:
    functions = {
        f"{each.domain}.{each.name}": _hash(ir.serde.serialize_function(each).SerializeToString())[:8]
        for each in model.ir.functions.values()
    }
    groups: dict[str, Mapping[str, object]] = {
        "input": outline.inputs,
        "output": outline.outputs,
        "opset": outline.opsets,
        "metadata": outline.metadata,
        "function": functions,
        "IR": {"version": outline.ir_version},
        "overridable": {"weights": outline.overridable},
    }
    return {f"{role} {name}": str(what) for role, group in groups.items() for name, what in group.items()}


def _compare(a: Mapping[str, str], b: Mapping[str, str]) -> Changes:
    return Changes(
        [Item(name, what) for name, what in a.items() if name not in b],
        [Item(name, what) for name, what in b.items() if name not in a],
        [Item(name, f"{what} -> {b[name]}") for name, what in a.items() if b.get(name, what) != what],
    )


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _contents(tensor: ir.TensorProtocol) -> str:
    data = (
        repr(list(tensor.string_data())).encode() if isinstance(tensor, ir.StringTensor) else tensor.tobytes()
    )
    return f"{_type(tensor)} #{_hash(data)[:16]}"


def _type(tensor: ir.TensorProtocol | None) -> str:
    assert tensor is not None
    return f"{tensor.dtype.name.lower()}{tensor.shape}"


class _Matcher:
    """Tools rename freely. Nodes pair up by the value they make, then by what they read, then by name."""

    def __init__(self, a: Model, b: Model) -> None:
        self._a, self._b = a, b
        self._contents = {
            v: _contents(v.const_value) for m in (a, b) for v in weights(m) if v.const_value is not None
        }
        # B's nodes with A's, and B's values with the names that they have in A.
        self._pairs: dict[Node, Node] = {}
        self._names: dict[Value, str] = {}
        self._unpaired = dict.fromkeys(a.nodes())
        for key in (self._by_output, self._by_contents, self._by_wiring, self._by_name):
            self._pair_by(key)

    def _pair_by(self, key: Callable[[Node], Hashable]) -> None:
        waiting: dict[Hashable, deque[Node]] = defaultdict(deque)
        for node in self._unpaired:
            waiting[kind(node), key(node)].append(node)
        for node in self._b.nodes():
            if node not in self._pairs and (candidates := waiting.get((kind(node), key(node)))):
                twin = self._pairs[node] = candidates.popleft()
                del self._unpaired[twin]
                self._names.update(zip(node.outputs, map(name_of, twin.outputs), strict=False))

    def _by_output(self, node: Node) -> Hashable:
        return next((value.name for value in node.outputs if value.name), None)

    def _by_contents(self, node: Node) -> Hashable:
        return tuple(map(self._identity, node.inputs)), tuple(sorted(_attributes(node).items()))

    def _by_wiring(self, node: Node) -> Hashable:
        return tuple(self._identity(value) for value in node.inputs if not is_constant(value)) or node

    def _by_name(self, node: Node) -> Hashable:
        return node.name

    def _identity(self, value: Value | None) -> str:
        if value is None:
            return ""
        return self._contents[value] if is_constant(value) else self._names.get(value, name_of(value))

    def nodes(self) -> Changes:
        pairs = [(self._pairs[node], node) for node in self._b.nodes() if node in self._pairs]
        changes = ((old, "; ".join(self._changes(old, new))) for old, new in pairs)
        return Changes(
            [Item(name_of(node), kind(node)) for node in self._unpaired],
            [Item(name_of(node), kind(node)) for node in self._b.nodes() if node not in self._pairs],
            [Item(name_of(node), f"{kind(node)}: {how}") for node, how in changes if how],
        )

    def _changes(self, old: Node, new: Node) -> Iterator[str]:
        before, after = _attributes(old), _attributes(new)
        for name in {**before, **after}:
            # An attribute that is left out has its default.
            was, now = before.get(name) or str(operand(old, name)), after.get(name) or str(operand(new, name))
            if was != now:
                yield f"{name} {was} -> {now}"
        for index, (one, other) in enumerate(itertools.zip_longest(old.inputs, new.inputs)):
            if self._identity(one) != self._identity(other):
                yield f"input {index} {_rewiring(one, other)}"
        was_out, now_out = ([v.name for v in node.outputs if v.is_graph_output()] for node in (old, new))
        if was_out != now_out and old.graph is self._a.graph:
            yield f"graph outputs {was_out} -> {now_out}"

    def weights(self) -> Changes:
        """A weight that only has a new name, or that was merged with an equal one, is no change."""
        a, b = ({name_of(value): value for value in weights(model)} for model in (self._a, self._b))

        def only_in(own: dict[str, Value], other: dict[str, Value]) -> list[Item]:
            there = {self._contents[value] for value in other.values()}
            lone = (v for name, v in own.items() if name not in other and self._contents[v] not in there)
            return [Item(name_of(value), _type(value.const_value)) for value in lone]

        changed = [name for name in a if name in b and self._contents[a[name]] != self._contents[b[name]]]
        return Changes(
            only_in(a, b), only_in(b, a), [Item(name, _distance(a[name], b[name])) for name in changed]
        )


def _rewiring(old: Value | None, new: Value | None) -> str:
    was, now = ("none" if value is None else name_of(value) for value in (old, new))
    if was != now:
        return f"{was} -> {now}"
    if is_constant(new):
        return f"{was} has other contents" if is_constant(old) else f"{was} is now a constant"
    return f"{was} has another source"


def _attributes(node: Node) -> dict[str, str]:
    """Subgraphs are left out: their nodes are compared one by one."""
    found = {}
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.TENSOR:
            found[name] = _contents(attribute.as_tensor())
        elif attribute.type not in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
            found[name] = str(
                list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value
            )
    return found


def _distance(old: Value, new: Value) -> str:
    one, other = old.const_value, new.const_value
    assert one is not None and other is not None
    if _type(one) != _type(other):
        return f"{_type(one)} -> {_type(other)}"
    if not is_float(old):
        return f"{_type(one)}, with other values"
    with np.errstate(all="ignore"):
        return f"{_type(one)}, off by {relative_l2(one.numpy(), other.numpy()):.2g} (relative L2)"
