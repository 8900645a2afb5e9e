"""Activations that go inside the runtime's FusedConv and FusedGemm."""

from __future__ import annotations

from onnx_ir import Node

from onnxopt.analysis.affine import as_affine, narrowed
from onnxopt.analysis.blocked import comes_from_conv
from onnxopt.analysis.clamp import CLAMPS, as_clamp
from onnxopt.analysis.fusable import ACTIVATIONS, Activation, as_activation
from onnxopt.analysis.rounding import reorders
from onnxopt.graph.nodes import first_input, given_inputs, kind
from onnxopt.graph.ops import QUANTIZERS
from onnxopt.graph.values import FLOAT, only_reader, rank
from onnxopt.graph.window import window
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule

_WITHOUT_FUSED_KERNEL = frozenset({"Add", "Mul", "AveragePool", "ConvTranspose"})


@rule(
    op(ACTIVATIONS, op({"Conv", "Gemm"}, name="producer"), name="node"),
    op(CLAMPS, op(_WITHOUT_FUSED_KERNEL, name="producer"), name="node"),
    stage=Stage.FUSE,
)
def fuse_activation(g: Builder, producer: Node, node: Node) -> Outcome:
    """f(Conv(x)) = FusedConv(x, activation=f), and f(Gemm(x)) = FusedGemm(x, activation=f)

    f is a Relu, Clip, LeakyRelu, Sigmoid, Tanh or HardSigmoid, or a Min or Max with a constant.
    """
    activation = as_activation(node)
    if activation is None:
        return None
    if (obstacle := _obstacle(producer, activation)) is not None:
        return Declined(obstacle)
    fused = f"com.microsoft.Fused{producer.op_type}"
    return g.replace(g.op(fused, *producer.inputs, like=producer, **activation.settings(kind(producer))))


def _obstacle(producer: Node, activation: Activation) -> str | None:
    feeders = {kind(value.producer()) for value in given_inputs(producer)}
    if kind(producer) == "Add" and "Conv" in feeders:
        return "the runtime fuses Conv, Add and activation itself, which a FusedConv would prevent"
    if kind(producer) in _WITHOUT_FUSED_KERNEL or (kind(producer), activation.name) == ("Gemm", "Clip"):
        return f"the runtime has no fused kernel for {activation.name} after {kind(producer)}"
    if producer.outputs[0].dtype != FLOAT:
        return "the runtime's fused kernels take float32 only"
    if feeders & QUANTIZERS:
        return "the layer is quantized, and the runtime would no longer see that"
    return None


@rule(
    op(CLAMPS, op("MaxPool", op("Conv", name="conv", shared=True), name="pool"), name="node"),
    stage=Stage.FUSE,
)
def clamp_before_maxpool(g: Builder, conv: Node, pool: Node, node: Node) -> Outcome:
    """Clip(MaxPool(Conv(x))) = MaxPool(Clip(Conv(x))), so that the Conv can take the clamp in."""
    clamp, activation, geometry = as_clamp(node), as_activation(node), window(pool)
    if clamp is None or activation is None or _obstacle(conv, activation) or len(pool.outputs) > 1:
        return None
    if only_reader(conv.outputs[0]) is not pool:
        return Declined(f"{conv.outputs[0].name} has another reader, or is an output")
    if geometry is not None and max(geometry.dilations) > 1 and any(geometry.pads):
        return Declined("a window could lie wholly in the padding")
    inputs = (conv.outputs[0] if value is clamp.x else value for value in node.inputs)
    return g.replace(g.op("MaxPool", g.op(kind(node), *inputs, like=node), like=pool))


@rule(op(ACTIVATIONS, op("BatchNormalization", name="norm"), name="node"), stage=Stage.FUSE)
@reorders()
def batchnorm_as_conv(g: Builder, norm: Node, node: Node) -> Outcome:
    """f(BatchNormalization(x)) = FusedConv(x, activation=f), a depthwise Conv of one element."""
    affine, activation, x = as_affine(norm), as_activation(node), first_input(norm)
    if affine is None or activation is None or x.dtype != FLOAT or (rank(x) or 0) < 3:
        return None
    count = affine.scale.size
    if count % g.target.channel_block and comes_from_conv(x):
        return Declined("at this number of channels, the runtime fuses the pair better by itself")
    scale, shift = narrowed(affine.scale, x), narrowed(affine.shift.ravel(), x)
    if scale is None or shift is None:
        return None
    settings = activation.settings("Conv")
    return g.replace(g.op("com.microsoft.FusedConv", x, scale[:, None], shift, group=count, **settings))
