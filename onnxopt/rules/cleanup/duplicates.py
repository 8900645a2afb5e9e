from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Hashable

import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from onnxopt.graph.marks import Mark
from onnxopt.graph.nodes import kind, signature_of, subgraphs
from onnxopt.graph.ops import COMMUTATIVE, QUANTIZERS, is_pure
from onnxopt.graph.values import SMALL, constant, dims, is_constant, is_pinned, size
from onnxopt.rewrite import ANY_OP, WHOLE_GRAPH, Builder, Outcome, op, rule

_DIGEST = Mark[bytes]("digest")
_GLIMPSE = Mark[str]("glimpse")


@rule(op(ANY_OP, name="node"))
def common_subexpression(g: Builder, node: Node) -> Outcome:
    """f(x) and f(x) are computed once.

    Random ops stay apart. So do QuantizeLinear and DequantizeLinear, which runtimes fuse with their readers.
    """
    if kind(node) in QUANTIZERS or subgraphs(node) or not is_pure(node):
        return None
    key = _computation(node)
    twin = g.memo.setdefault(key, node)
    if twin is node or twin.graph is None or _computation(twin) != key:
        g.memo[key] = node
        return None
    return g.replace(*(value if value.name else None for value in twin.outputs))


def _computation(node: Node) -> Hashable:
    known = signature_of(node)
    assert known is not None
    inputs = [_contents(value) if _is_small_constant(value) else value for value in node.inputs]
    settings = {name: _setting(attribute) for name, attribute in node.attributes.items()}
    return (
        kind(node),
        frozenset(inputs) if kind(node) in COMMUTATIVE and len(inputs) == 2 else tuple(inputs),
        frozenset(item for item in settings.items() if item[1] != repr(known.defaults.get(item[0]))),
        tuple(bool(value.name) for value in node.outputs),
    )


def _setting(attribute: ir.Attr) -> Hashable:
    if isinstance(attribute.value, int | float | str):
        return repr(attribute.value)  # Unlike ==, this tells 0.0 from -0.0.
    proto = ir.serde.serialize_attribute(attribute)
    if proto.HasField("t"):
        proto.t.ClearField("name")
    return proto.SerializeToString()


def _is_small_constant(value: Value | None) -> bool:
    return value is not None and is_constant(value) and (size(value) or 0) <= SMALL


def _contents(value: Value | None) -> Hashable:
    assert value is not None and value.const_value is not None
    if _DIGEST.get(value) is None:
        tensor = value.const_value
        data = (
            repr(list(tensor.string_data())).encode()
            if isinstance(tensor, ir.StringTensor)
            else tensor.tobytes()
        )
        _DIGEST.set(value, hashlib.sha256(data).digest())
    return value.dtype, dims(value), _DIGEST.get(value)


@rule(WHOLE_GRAPH)
def duplicate_weights(g: Builder, graph: Graph) -> Outcome:
    """Constants of the same type, dims and contents are stored once."""
    lookalikes: dict[Hashable, list[Value]] = defaultdict(list)
    for value in graph.initializers.values():
        if is_constant(value) and not is_pinned(value):
            lookalikes[value.dtype, dims(value), _glimpse(value)].append(value)
    first: dict[Hashable, Value] = {}
    candidates = (value for group in lookalikes.values() if len(group) > 1 for value in group)
    copies = {v: original for v in candidates if (original := first.setdefault(_contents(v), v)) is not v}
    return g.replace_values(copies, note=f"{len(copies)} merged") if copies else None


def _glimpse(value: Value) -> Hashable:
    """The first few elements, which tell most large weights apart without reading them whole."""
    if _GLIMPSE.get(value) is None:
        array = None if _is_small_constant(value) else constant(value)
        _GLIMPSE.set(value, "" if array is None else repr(array.flat[:16].tolist()))
    return _GLIMPSE.get(value)
