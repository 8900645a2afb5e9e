"""Facts about ops, for rules, checks and searches to share."""

from __future__ import annotations

from onnx_ir import DataType, Node, Value

from onnxopt.graph.nodes import MICROSOFT, kind, nested, operand, signature_of


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Each output element depends on the same element of the first input; any other input is a setting.
UNARY = _ops(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu "
    "HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink "
    "Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu "
    "com.microsoft.Gelu com.microsoft.QuickGelu"
)
# Elementwise over all inputs, which are broadcast against each other.
BROADCASTING = _ops(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max "
    "Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor"
)
ELEMENTWISE = UNARY | BROADCASTING
COMMUTATIVE = _ops("Add And BitwiseAnd BitwiseOr BitwiseXor Equal Max Min Mul Or Xor")
# The same elements in the same order, under other dims.
RESHAPING = _ops("Flatten Reshape Squeeze Unsqueeze")
RESHAPES = RESHAPING | {"Identity"}
# The same elements under other dims, perhaps with the axes in another order.
VIEWS = RESHAPING | {"Transpose"}
SHUFFLES = _ops("DepthToSpace SpaceToDepth")
# Each element of a result is an element of the first input.
PICKING = (
    RESHAPES | VIEWS | SHUFFLES | _ops("Compress Expand Gather GatherElements GatherND Slice Split Tile")
)
# Likewise, but perhaps in another type.
COPYING = PICKING | {"Cast"}
# They compute nothing: each element of a result is one that they were given.
MOVES = PICKING | _ops("Concat ConstantOfShape Pad Trilu Where")
# They read only the dims of their input.
MEASURES = _ops("Shape Size")
REDUCTIONS = _ops(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare"
)
SOFTMAXES = _ops("Hardmax LogSoftmax Softmax")
POOLS = _ops("AveragePool LpPool MaxPool")
GLOBAL_POOLS = _ops("GlobalAveragePool GlobalLpPool GlobalMaxPool")
MAX_POOLS = _ops("GlobalMaxPool MaxPool")
CONVOLUTIONS = _ops("Conv com.microsoft.FusedConv")
QUANTIZED_CONVOLUTIONS = _ops("ConvInteger QLinearConv")
ALL_CONVOLUTIONS = CONVOLUTIONS | QUANTIZED_CONVOLUTIONS | {"ConvTranspose"}
# The standard linear layers, whose second input is the weight.
LAYERS = _ops("Conv ConvTranspose Gemm MatMul")
# They sum products of two float operands.
CONTRACTIONS = LAYERS | CONVOLUTIONS | _ops("Einsum com.microsoft.FusedGemm com.microsoft.FusedMatMul")
RECURRENT = _ops("GRU LSTM RNN")
# They do many multiplications for each element that they read.
COMPUTE_BOUND = CONTRACTIONS | RECURRENT | _ops("Attention MatMulInteger")
# They take their statistics from their input, unlike BatchNormalization.
NORMALIZATIONS = _ops("GroupNormalization InstanceNormalization LayerNormalization RMSNormalization")
RESIZES = _ops("Resize Upsample")
QUANTIZED_UNARY = _ops("com.microsoft.QLinearLeakyRelu com.microsoft.QLinearSigmoid")
# Each operand is followed by its scale and its zero point.
QUANTIZED_BINARY = _ops("com.microsoft.QLinearAdd com.microsoft.QLinearMul")
QUANTIZE = _ops("QuantizeLinear com.microsoft.QuantizeLinear")
DEQUANTIZE = _ops("DequantizeLinear com.microsoft.DequantizeLinear")
QUANTIZERS = QUANTIZE | DEQUANTIZE | {"DynamicQuantizeLinear"}
RANDOM = _ops("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
# The result is a position, which flips when two floats are nearly tied.
SELECTIONS = _ops("ArgMax ArgMin TopK")
# A rounding error in a float input can change the result by a whole step.
DISCONTINUOUS = (
    SELECTIONS
    | _ops("Ceil Equal Floor Greater GreaterOrEqual Hardmax Less LessOrEqual Mod NonMaxSuppression NonZero")
    | _ops("Round Sign ThresholdedRelu Unique DynamicQuantizeLinear QuantizeLinear")
    | _ops("ai.onnx.ml.TreeEnsemble ai.onnx.ml.TreeEnsembleClassifier ai.onnx.ml.TreeEnsembleRegressor")
)


def is_tiny_type(value: Value) -> bool:
    """Whether its type is a float8 or narrower. Gather, Slice and Tile take none of those."""
    return value.dtype is not None and value.dtype > DataType.BFLOAT16


def is_random(node: Node) -> bool:
    return kind(node) in RANDOM or (kind(node) == "Dropout" and bool(operand(node, "training_mode")))


def is_foreign(node: Node) -> bool:
    """Whether the node holds an op that we know nothing about, and which may have side effects."""
    return any(signature_of(inner) is None and inner.domain != MICROSOFT for inner in nested([node]))


def is_pure(node: Node) -> bool:
    """Whether equal inputs are sure to give equal outputs."""
    return all(signature_of(inner) is not None and not is_random(inner) for inner in nested([node]))
