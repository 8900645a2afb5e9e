"""Fast convolution: the rule that offers Winograd's method and the FFT to the tuner."""

from __future__ import annotations

from onnx_ir import Node

from onnxopt.analysis.rounding import EXPOSE_LEAKS, magnified
from onnxopt.analysis.sample_shapes import sample_shape
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule
from onnxopt.rules.conv.bilinear import winograd
from onnxopt.rules.conv.common import NEEDS_OPSET_11, as_convolution
from onnxopt.rules.conv.epilogue import epilogue_of
from onnxopt.rules.conv.methods import METHODS, Problem, RowMethod, shortlist
from onnxopt.rules.conv.rows import convolve_rows
from onnxopt.rules.conv.tiles import convolve_tiles


@rule(op("Conv", name="node"), stage=Stage.CHOICE, variants=list(METHODS), spreads=True)
def fast_convolution(g: Builder, node: Node, variant: str) -> Outcome:
    """Conv(x, w) = Aᵀ·[(G·w) ⊙ (Bᵀ·x)] on each tile of x, by Winograd's method or the FFT.

    The number in a variant is the side of its input tile. The runtime transforms the weights at load, so
    the file does not grow. The elementwise ops after the Conv run on the tiles too. A NaN or an infinity in
    x spreads over its tile.
    """
    conv, method = as_convolution(node), METHODS[variant]
    if conv is None or max(conv.window.strides) > 1 or max(conv.window.kernel) == 1 or conv.axes > 2:
        return None
    if not method.fits(conv.window) or (isinstance(method, RowMethod) and not conv.is_never_empty):
        return None
    if (shape := sample_shape(g, node.outputs[0])) is not None:
        problem = Problem(conv.window, conv.layer.in_channels, shape, is_threaded=g.options.threads != 1)
        if variant not in shortlist(problem):
            return None
    if g.options.low_memory:
        return Declined("the transformed weights are larger, and --low-memory was given")
    if g.opset < 11:
        return NEEDS_OPSET_11
    if (refusal := magnified(g, node.outputs, EXPOSE_LEAKS)) is not None:
        return refusal
    epilogue = epilogue_of(node.outputs[0])
    if isinstance(method, RowMethod):
        algorithm = winograd(method.span, conv.window.kernel[0])
        result = convolve_rows(g, conv, epilogue, algorithm, in_strips=method.in_strips)
    else:
        result = convolve_tiles(g, conv, epilogue, method)
    g.consume(node, *epilogue.nodes)
    return g.replace_values({epilogue.result: result}, note=variant)
