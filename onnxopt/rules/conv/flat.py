"""1-D convolutions as 2-D ones, since the runtime has its blocked layout only for images."""

from __future__ import annotations

from typing import Any

from onnx_ir import Node, Value

from onnxopt.analysis.blocked import channels, unit_conv
from onnxopt.analysis.layer import as_layer
from onnxopt.graph.nodes import given_inputs, kind, upstream
from onnxopt.graph.ops import ELEMENTWISE
from onnxopt.graph.values import FLOAT, constant, dims, is_constant, is_pinned, rank, readers
from onnxopt.graph.window import window
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule


@rule(op("Conv", name="node"), stage=Stage.CHOICE)
def conv_1d_as_2d(g: Builder, node: Node) -> Outcome:
    """A run of 1-D Convs and elementwise ops is computed on images of height 1, for the blocked layout."""
    if not _can_lift(node) or g.memo.setdefault((conv_1d_as_2d, node), node) is not node:
        return None
    members = _connected_run(node)
    g.memo.update({(conv_1d_as_2d, member): node for member in members})
    inside = set(members)
    lifted: dict[Value, Value] = {}

    def lift(value: Value | None) -> Value | None:
        if value is None or (rank(value) or 0) < 2:
            return value
        if value not in lifted:
            array = constant(value)
            lifted[value] = _enter(g, value, inside) if array is None else g.constant(array[..., None, :])
        return lifted[value]

    for member in members:
        settings: dict[str, Any] = {}
        if kind(member) == "Conv" and (w := window(member)) is not None:
            settings = {
                "strides": [1, *w.strides],
                "dilations": [1, *w.dilations],
                "pads": [0, *w.before, 0, *w.after],
            }
            settings |= dict.fromkeys(("kernel_shape", "auto_pad"))
        lifted[member.outputs[0]] = g.op(kind(member), *map(lift, member.inputs), like=member, **settings)
    results = (member.outputs[0] for member in members)
    leaving = [value for value in results if is_pinned(value) or not inside.issuperset(readers(value))]
    g.consume(*members)
    return g.replace_values({value: g.op("Squeeze", lifted[value], axes=[2]) for value in leaving})


def _enter(g: Builder, value: Value, inside: set[Node]) -> Value:
    """The value as an image of height 1.

    One that a residual Add reads goes through a unit Conv: the Add stays in the blocked layout only if both
    its inputs come out of a Conv.
    """
    image = g.op("Unsqueeze", value, axes=[(rank(value) or 0) - 1])
    count = channels(image)
    is_residual = any(reader in inside and kind(reader) == "Add" for reader in readers(value))
    return (
        unit_conv(g, image, count) if is_residual and count and count % g.target.channel_block == 0 else image
    )


def _can_lift(node: Node) -> bool:
    result = node.outputs[0]
    if result.dtype != FLOAT or rank(result) != 3:
        return False
    if kind(node) == "Conv":
        return as_layer(node) is not None and window(node) is not None
    # The runtime has no blocked form of an op that broadcasts one tensor against another.
    return kind(node) in ELEMENTWISE and all(
        is_constant(v) or (dims(v) or ())[1:2] == (dims(result) or ())[1:2] for v in given_inputs(node)
    )


def _connected_run(conv: Node) -> list[Node]:
    """The Convs and elementwise ops that are connected to this Conv, producers first."""
    found, pending = {conv: None}, [conv]
    while pending:
        node = pending.pop()
        for other in (*(value.producer() for value in given_inputs(node)), *readers(node.outputs[0])):
            if other is not None and other not in found and other.graph is conv.graph and _can_lift(other):
                found[other] = None
                pending.append(other)
    return upstream((node.outputs[0] for node in found), found.__contains__)
