"""A Pad, as padding that the Conv or the pool behind it can do itself."""

from __future__ import annotations

from onnx_ir import Node, Value

from onnxopt.graph.nodes import DYNAMIC, first_input, kind, operand
from onnxopt.graph.values import is_pinned, readers, static_dim
from onnxopt.graph.window import Window, window
from onnxopt.rewrite import Builder, Declined


def fill_value(pad: Node) -> float | None:
    fill = operand(pad, "constant_value", 0)
    if operand(pad, "mode") != "constant" or fill is DYNAMIC:
        return None
    return float((fill or [0])[0] if isinstance(fill, list) else fill)


def may_overhang(geometry: Window, x: Value) -> bool:
    """Whether the window can be larger than the padded image, which ONNX Runtime's pools let pass."""
    return any((static_dim(x, axis) or 1) + added < 1 for axis, added in enumerate(geometry.growth, start=2))


def counts_zeros(pool: Node, geometry: Window) -> bool:
    """Whether an AveragePool can take zeros from outside the image into an average."""
    x = first_input(pool)
    leaves_image = any(geometry.pads) or operand(pool, "ceil_mode") or may_overhang(geometry, x)
    return bool(leaves_image and operand(pool, "count_include_pad"))


def absorb_pad(g: Builder, pad: Node, reader: Node) -> Window | Declined:
    """The reader's window with the Pad's amounts added to its own."""
    own, amounts, axes = window(reader), operand(pad, "pads"), operand(pad, "axes")
    if own is None or DYNAMIC in (amounts, axes):
        return Declined("the amount of padding is known only at run time")
    count = len(own.kernel) + 2
    before, after = [0] * count, [0] * count
    for index, axis in enumerate(range(count) if axes is None else axes):
        before[axis], after[axis] = amounts[index], amounts[index + len(amounts) // 2]
    if min(*before, *after) < 0 or any(before[:2] + after[:2]):
        return Declined("the Pad crops, or pads the batch or the channels")
    # A Pad that feeds several layers vanishes with the last of them.
    result = pad.outputs[0]
    if (
        is_pinned(result)
        or len(readers(result)) == 1
        or any(kind(r) != kind(reader) for r in readers(result))
    ):
        g.consume(pad)
    return Window(
        own.kernel,
        own.strides,
        own.dilations,
        tuple(a + b for a, b in zip(own.before, before[2:], strict=True)),
        tuple(a + b for a, b in zip(own.after, after[2:], strict=True)),
    )
