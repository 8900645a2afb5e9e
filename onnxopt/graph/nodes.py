"""Reading a node the same way at every opset, and walking its subgraphs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Final, cast

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from onnxopt.graph.marks import OWNER
from onnxopt.graph.values import Array, constant, elements, new_constant, rank, set_dims, size

STANDARD_DOMAINS = ("", "ai.onnx.ml")
MICROSOFT = "com.microsoft"


class Dynamic:
    """Stands for an operand that is computed at run time."""


DYNAMIC: Final = Dynamic()
# Attributes that changed their name when they became inputs.
_OLD_NAMES = {"constant_value": "value", "K": "k"}
_SINGLE = onnx.defs.OpSchema.FormalParameterOption.Single
_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS


@dataclass(frozen=True)
class Signature:
    """An op's schema at one opset, in a form that is quick to ask."""

    schema: onnx.defs.OpSchema
    inputs: tuple[str, ...]
    required_inputs: dict[int, str]
    input_types: tuple[str, ...]
    output_types: tuple[str, ...]
    defaults: dict[str, Any]
    attribute_types: dict[str, ir.AttributeType]
    # For each type variable, the types that it may stand for, such as "tensor(float)".
    constraints: dict[str, frozenset[str]]

    def admits(self, formal: str, dtype: ir.DataType) -> bool:
        """Whether an input's or an output's type variable may stand for a tensor of this type."""
        return f"tensor({dtype.name.lower()})" in self.constraints.get(formal, (formal,))

    def input_type(self, index: int) -> str:
        """The last formal input stands for all that follow it."""
        return self.input_types[min(index, len(self.input_types) - 1)]

    def output_type(self, index: int) -> str:
        return self.output_types[min(index, len(self.output_types) - 1)]

    def attribute_name(self, operand: str) -> str | None:
        return next((n for n in (operand, _OLD_NAMES.get(operand)) if n in self.attribute_types), None)


@functools.cache
def signature(domain: str, op_type: str, version: int | None) -> Signature | None:
    if version is None or not onnx.defs.has(op_type, version, domain):
        return None
    schema = onnx.defs.get_schema(op_type, version, domain)
    attributes = schema.attributes
    return Signature(
        schema,
        tuple(formal.name for formal in schema.inputs),
        {index: formal.name for index, formal in enumerate(schema.inputs) if formal.option == _SINGLE},
        tuple(formal.type_str for formal in schema.inputs),
        tuple(formal.type_str for formal in schema.outputs),
        {
            name: ir.serde.deserialize_attribute(attribute.default_value).value
            for name, attribute in attributes.items()
            if attribute.default_value.type
        },
        {name: ir.AttributeType(cast(int, attribute.type)) for name, attribute in attributes.items()},
        {each.type_param_str: frozenset(each.allowed_type_strs) for each in schema.type_constraints},
    )


def signature_of(node: Node) -> Signature | None:
    return signature(node.domain, node.op_type, node.version)


def is_same_op(node: Node, version: int | None) -> bool:
    """Whether the node means the same at another opset of its domain."""
    own, other = signature_of(node), signature(node.domain, node.op_type, version)
    if own is None or other is None:
        return version == node.version
    return own.schema.since_version == other.schema.since_version


def kind(node: Node | None) -> str:
    """The op type, with the domain before it unless that is the standard one."""
    if node is None:
        return ""
    # This is called more often than anything else, and the properties would triple its time.
    return f"{node._domain}.{node._op_type}" if node._domain else node._op_type


def opset_of(node: Node) -> int:
    return node.version or 0


def input_at(node: Node, index: int) -> Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def first_input(node: Node) -> Value:
    value = node.inputs[0]
    assert value is not None
    return value


def given_inputs(node: Node) -> list[Value]:
    return [value for value in node.inputs if value is not None]


def operand(node: Node, name: str, default: Any = None) -> Any:
    """An attribute, or the input that took its place in a later opset, as plain Python numbers.

    If it is absent, the result is the schema's default, or else `default`. An input that is not
    constant gives DYNAMIC. One of a higher rank is flattened, and a lone axis is a list, as in runtimes.
    """
    known = signature_of(node)
    if known is not None and name in known.inputs:
        value = input_at(node, known.inputs.index(name))
        if value is None:
            return default
        array = constant(value)
        if array is None:
            return DYNAMIC
        return (array.ravel() if array.ndim > 1 or name == "axes" else array).tolist()
    if known is not None:
        name = known.attribute_name(name) or name
    if (attribute := node.attributes.data.get(name)) is not None:
        found = attribute.value
    else:
        found = default if known is None else known.defaults.get(name, default)
    return list(found) if isinstance(found, tuple) else found


def symbolic_operand(node: Node, name: str) -> Any:
    """As `operand`, for a list of integers that may be computed: each is a Dim, or None if it is unknown."""
    found = operand(node, name)
    if found is not DYNAMIC or (known := signature_of(node)) is None:
        return found
    value = node.inputs[known.inputs.index(name)]
    count = None if value is None else size(value)
    return DYNAMIC if count is None else elements(value) or [None] * count


def perm_of(transpose: Node) -> tuple[int, ...]:
    """The permutation of a Transpose. It is empty if the node leaves it to a rank that is not known."""
    return tuple(operand(transpose, "perm") or reversed(range(rank(transpose.inputs[0]) or 0)))


def held_constant(attributes: Iterable[ir.Attr]) -> Value | None:
    """What a Constant node with these attributes holds, as a constant without a name."""
    attribute = next((a for a in attributes if a.name.startswith("value")), None)
    if attribute is None:
        return None
    if attribute.name != "value":
        dtype = {"f": np.float32, "i": np.int64, "s": object}[attribute.name.removeprefix("value_")[0]]
        return new_constant(np.array(attribute.value, dtype))
    tensor = attribute.value
    value = Value(type=ir.TensorType(tensor.dtype), const_value=tensor)
    set_dims(value, tensor.shape.numpy())
    return value


def fill_of(node: Node) -> Array:
    """The scalar that a ConstantOfShape repeats."""
    tensor = operand(node, "value")
    return np.zeros((), np.float32) if tensor is None else np.asarray(tensor.numpy()).reshape(())


def subgraphs(node: Node) -> list[Graph]:
    found: list[Graph] = []
    for attribute in node.attributes.data.values():
        if attribute.type == _GRAPH:
            found.append(attribute.value)
        elif attribute.type == _GRAPHS:
            found.extend(attribute.value)
    return found


def passed_on(result: Value) -> Value:
    """What a subgraph's output is, behind the Identity that names it."""
    node = result.producer()
    return first_input(node) if node is not None and kind(node) == "Identity" else result


def owner(graph: Graph) -> Node | None:
    """The node that holds a subgraph."""
    return OWNER.get(graph)


def nested(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, each followed by those in its subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested(graph)


def reads(node: Node) -> list[Value]:
    """The node's inputs, and the values that its subgraphs capture from outside."""
    values = given_inputs(node)
    for graph in subgraphs(node):
        values += [value for inner in graph for value in reads(inner) if value.graph is not graph]
    return values


def upstream(values: Iterable[Value], within: Callable[[Node], bool]) -> list[Node]:
    """The nodes that compute the values, producers first, as far back as `within` accepts them."""
    ordered: list[Node] = []
    seen: set[Node] = set()
    stack = [(value.producer(), False) for value in reversed(list(values))]
    while stack:
        node, expanded = stack.pop()
        if node is not None and expanded:
            ordered.append(node)
        elif node is not None and node not in seen and within(node):
            seen.add(node)
            stack.append((node, True))
            stack += [(value.producer(), False) for value in reversed(reads(node))]
    return ordered
