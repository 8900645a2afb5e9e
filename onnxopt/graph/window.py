"""The geometry of a Conv or a pool."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_ir import Node

from onnxopt.graph.nodes import input_at, operand
from onnxopt.graph.values import dims, static_dim


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis. `before` and `after` are the padding."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    @property
    def pads(self) -> list[int]:
        return [*self.before, *self.after]

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    @property
    def growth(self) -> tuple[int, ...]:
        """How much longer than its input each axis of the result would be with a stride of 1."""
        return tuple(a + b - span + 1 for a, b, span in zip(self.before, self.after, self.spans, strict=True))


def window(node: Node) -> Window | None:
    """The node's window with its padding spelled out, or None if that depends on a dynamic size."""
    weight = input_at(node, 3 if node.op_type == "QLinearConv" else 1)
    kernel = operand(node, "kernel_shape") or (dims(weight) or ())[2:]
    if not kernel or not all(isinstance(k, int) for k in kernel):
        return None
    count = len(kernel)
    strides = operand(node, "strides") or [1] * count
    dilations = operand(node, "dilations") or [1] * count
    mode = operand(node, "auto_pad") or "NOTSET"
    pads = (mode == "NOTSET" and operand(node, "pads")) or [0] * 2 * count
    if mode.startswith("SAME"):
        # Runtimes disagree on SAME with dilation, and a ConvTranspose means something else by it.
        if node.op_type == "ConvTranspose" or max(dilations) > 1:
            return None
        for axis, (k, stride) in enumerate(zip(kernel, strides, strict=True)):
            length = 1 if stride == 1 else static_dim(input_at(node, 0), axis + 2)
            if length is None or (total := k - (length % stride or stride)) < 0:
                return None
            pads[axis] = total // 2 if mode == "SAME_UPPER" else total - total // 2
            pads[axis + count] = total - pads[axis]
    if (len(strides), len(dilations), len(pads)) != (count, count, 2 * count):
        return None
    return Window(
        tuple(map(int, kernel)), tuple(strides), tuple(dilations), tuple(pads[:count]), tuple(pads[count:])
    )
