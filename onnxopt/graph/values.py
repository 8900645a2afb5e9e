"""What is known about a value: its contents, type, dims and readers."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from onnxopt.graph.marks import KEPT, Mark
from onnxopt.graph.shapes.symbols import Dim as Dim

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
# Dims that compare equal are proven to be equal sizes.
Dims: TypeAlias = tuple[Dim, ...]

FLOAT = ir.DataType.FLOAT
# Constants up to this many elements are cheap to copy, hash and hand to shape inference.
SMALL = 1024
# The tensors that shapes are computed in: their types, and the most elements that they have.
SHAPE_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
SHAPE_SIZED = 64

CONTENTS = Mark[Array]("contents")
_ARRAY = Mark[Array]("array")
_DIMS = Mark[Dims | None]("dims")


def is_constant(value: Value | None) -> bool:
    """An initializer that is also an input is only a default, and so no constant."""
    return value is not None and value.const_value is not None and not value.is_graph_input()


def constant(value: Value | None) -> Array | None:
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    if (array := _ARRAY.get(value)) is not None:
        return array
    array = value.const_value.numpy()
    if array.size <= SMALL:
        _ARRAY.set(value, array)
    return array


def scalar(value: Value | None) -> Any:
    """The number in a constant of one element, or None."""
    array = constant(value) if value is not None and size(value) == 1 else None
    return None if array is None else array.item()


def contents(value: Value | None) -> Array | None:
    """What a small integer or boolean tensor holds, be it constant or computed from shapes.

    The elements are objects: each is a Dim, or None where it is unknown.
    """
    if value is None:
        return None
    if value.const_value is None:
        return CONTENTS.get(value)
    is_shape_like = value.dtype in SHAPE_TYPES and value.const_value.size <= SHAPE_SIZED
    array = constant(value) if is_shape_like else None
    return None if array is None else array.astype(object)


def elements(value: Value | None) -> list[Dim | None] | None:
    """The contents, as a flat list."""
    array = contents(value)
    return None if array is None else list(array.flat)


def decided(value: Value | None) -> Array | None:
    """The contents in the value's own type, if they are all numbers."""
    held = contents(value)
    if value is None or held is None or not all(isinstance(item, int) for item in held.flat):
        return None
    return held.astype(numpy_dtype(value))


def stored_bytes(value: Value) -> int:
    tensor = value.const_value
    if isinstance(tensor, ir.StringTensor):
        return sum(map(len, tensor.string_data()))
    return 0 if tensor is None else tensor.nbytes


def new_constant(array: Array) -> Value:
    tensor: ir.TensorProtocol
    if array.dtype.kind in "OSU":
        encoded = [item.encode() if isinstance(item, str) else item for item in array.flat]
        tensor = ir.StringTensor(encoded, shape=ir.Shape(array.shape))
    else:
        tensor = ir.Tensor(np.require(array, requirements="C"))
    value = Value(type=ir.TensorType(tensor.dtype), const_value=tensor)
    set_dims(value, array.shape)
    return value


def dims(value: Value | None) -> Dims | None:
    """The proven dims, or None if even the rank is unknown. `Value.shape` is only what a file declares."""
    return None if value is None else _DIMS.get(value)


def set_dims(value: Value, proven: Sequence[Dim] | None) -> None:
    _DIMS.set(value, None if proven is None else tuple(proven))


def shape_key(value: Value) -> Hashable:
    """A key that is equal for values whose shapes are equal in every run."""
    return dims(value) or value


def rank(value: Value | None) -> int | None:
    shape = dims(value)
    return None if shape is None else len(shape)


def dim_at(value: Value | None, axis: int) -> Dim | None:
    shape = dims(value)
    return shape[axis] if shape is not None and -len(shape) <= axis < len(shape) else None


def static_dim(value: Value | None, axis: int) -> int | None:
    dim = dim_at(value, axis)
    return dim if isinstance(dim, int) else None


def size(value: Value) -> int | None:
    """The number of elements, where it is static."""
    shape, count = dims(value), 1
    for dim in shape or ():
        if not isinstance(dim, int):
            return None
        count *= dim
    return None if shape is None else count


def is_tensor(value: Value) -> bool:
    return isinstance(value.type, ir.TensorType)


def is_float(value: Value) -> bool:
    return is_tensor(value) and value.dtype in (FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16)


def numpy_dtype(value: Value) -> np.dtype[Any]:
    assert value.dtype is not None
    return value.dtype.numpy()


def broadcasts_into(shape: Sequence[Dim], target: Dims | None) -> bool:
    """Whether broadcasting against `shape` provably leaves `target` as it is."""
    if target is None:
        return not shape
    return len(shape) <= len(target) and all(
        dim in (1, other) for dim, other in zip(reversed(shape), reversed(target), strict=False)
    )


def is_pinned(value: Value) -> bool:
    """Whether the value must survive under its name: an output, or one that the user keeps."""
    return value.is_graph_output() or bool(KEPT.get(value))


def why_pinned(value: Value) -> str:
    return f"{value.name} is {'an output' if value.is_graph_output() else 'kept'}"


def all_readers(value: Value) -> Iterator[Node]:
    """Every node that reads the value, once for each use, even if a rule has only proposed it."""
    # `Value.uses()` copies the list, which is quadratic over a constant that a whole graph shares.
    return (use.node for use in value._uses)


def readers(value: Value) -> list[Node]:
    return [node for node in dict.fromkeys(all_readers(value)) if node.graph is not None]


def only_reader(value: Value) -> Node | None:
    """The one node that needs the value, if nothing else does."""
    found = None
    for node in all_readers(value):
        if node.graph is not None and node is not found:
            if found is not None:
                return None
            found = node
    return found if found is not None and not is_pinned(value) and found.graph is value.graph else None


def graph_of(item: Value | Node) -> Graph:
    assert isinstance(item.graph, Graph)
    return item.graph


def name_of(item: Value | Node) -> str:
    return item.name or ""


def is_unused(value: Value) -> bool:
    return not is_pinned(value) and all(node.graph is None for node in all_readers(value))
