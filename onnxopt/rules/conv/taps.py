"""A Conv of an enlarged image, whose products are made on the small one."""

from __future__ import annotations

import math

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.rounding import EXPOSE_LEAKS, reorders
from onnxopt.analysis.sample_shapes import sample_shape
from onnxopt.analysis.sizes import size_of
from onnxopt.graph.values import Array
from onnxopt.graph.window import Window
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule
from onnxopt.rules.conv.common import Convolution, as_convolution, channels_first, channels_last, total
from onnxopt.rules.conv.image_resize import ImageResize, as_image_resize
from onnxopt.rules.conv.methods import MOVE

# Which of a Concat's resized inputs are taken. At one end of a pyramid, a level is hardly enlarged.
_PARTS = {"all parts": slice(None), "not the first part": slice(1, None), "not the last part": slice(-1)}
# A fast convolution takes little more than this share of the plain Conv's time.
_MOST_SHARE = 0.55


@rule(
    op("Conv", op({"Resize", "Concat"}), name="node"), stage=Stage.CHOICE, variants=list(_PARTS), spreads=True
)
@reorders(EXPOSE_LEAKS)
def taps_before_resize(g: Builder, node: Node, variant: str) -> Outcome:
    """Conv(Resize(x), w) = Σ over the taps t of Shiftₜ(Resize(Conv(x, wₜ))), where each wₜ is 1x1.

    Along each axis, the Resize, the shifts and the sum are one matrix product. It holds for any mode and
    any factor. Of a Concat, the other inputs keep a Conv of their own. A NaN or an infinity in x spreads
    over the image.
    """
    conv = as_convolution(node)
    if conv is None or conv.axes != 2 or max(conv.window.kernel) == 1 or not conv.is_never_empty:
        return None
    if conv.layer.in_channels == 1:  # No products are saved. The rule writes such Convs itself.
        return None
    shares = conv.shares()
    found = [(at, as_image_resize(part.producer())) for at, (part, _) in enumerate(shares)]
    resizes = dict([(at, resize) for at, resize in found if resize and resize.is_separable][_PARTS[variant]])
    if not resizes or not all(_pays(g, conv, resize) for resize in resizes.values()):
        return None
    terms = [_from_small_image(g, resize, shares[at][1], conv.window) for at, resize in resizes.items()]
    result, bias = total(g, terms), conv.bias()
    if not (rest := [share for at, share in enumerate(shares) if at not in resizes]):
        return g.replace(
            channels_first(g, result if bias is None else g.op("Add", result, bias), 2), note=variant
        )
    parts, weights = zip(*rest, strict=True)
    joined = parts[0] if len(parts) == 1 else g.op("Concat", *parts, axis=1)
    own = g.op("Conv", joined, np.concatenate(weights, axis=1), bias, like=node)
    return g.replace(g.op("Add", own, channels_first(g, result, 2)), note=variant)


def _pays(g: Builder, conv: Convolution, resize: ImageResize) -> bool:
    """Whether this part may beat a fast convolution, by the multiply-adds for each output channel."""
    small, large = sample_shape(g, resize.x), sample_shape(g, conv.layer.node.outputs[0])
    if not small or not large:
        return True
    (_, inputs, height, width), (rows, columns) = small, conv.window.kernel
    products = height * width * rows * columns * (inputs + 3 * MOVE)
    spreading = height * rows * large[3] * (width * columns + large[2] + 2 * MOVE)
    pixels = math.prod(large[2:])
    return products + spreading + 3 * MOVE * pixels < _MOST_SHARE * pixels * rows * columns * inputs


def _from_small_image(g: Builder, resize: ImageResize, weights: Array, window: Window) -> Value:
    """The Conv of the resized image, channels last."""
    (outputs, inputs, rows, columns), x = weights.shape, resize.x
    by_tap = g.op("Conv", x, weights.transpose(2, 3, 0, 1).reshape(-1, inputs, 1, 1))
    split = g.op("Reshape", channels_last(g, by_tap, 2), [0, 0, 0, rows, columns * outputs])
    vertical, horizontal = (_spreading_matrix(g, resize, window, axis) for axis in (2, 3))
    tall, wide = (size_of(g, matrix, [1]) for matrix in (vertical, horizontal))
    height, width = (size_of(g, matrix, [0]) for matrix in (vertical, horizontal))

    def shaped(value: Value, *sizes: Value | list[int]) -> Value:
        return g.op("Reshape", value, g.op("Concat", [-1], *sizes, axis=0))

    widened = g.op(
        "MatMul", horizontal, shaped(g.op("Transpose", split, perm=[0, 1, 3, 2, 4]), wide, [outputs])
    )
    image = g.op("MatMul", vertical, shaped(widened, tall, g.op("Mul", width, outputs)))
    return shaped(image, height, width, [outputs])


def _spreading_matrix(g: Builder, resize: ImageResize, window: Window, axis: int) -> Value:
    """For each position of the result along an axis, the weight of each [position of x, tap]."""
    is_along, taps = np.arange(2, 4) == axis, window.kernel[axis - 2]
    shifted = g.op(
        "Conv",
        resize.matrix(g, axis),
        np.eye(taps, dtype=np.float32).reshape(taps, 1, *np.where(is_along, taps, 1)),
        pads=np.tile(is_along, 2) * window.pads,
        strides=np.where(is_along, window.strides, 1),
        dilations=np.where(is_along, window.dilations, 1),
    )
    return g.op("Flatten", g.op("Transpose", shifted, perm=[axis, 0, 5 - axis, 1]))
