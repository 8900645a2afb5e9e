"""The oldest ONNX Runtime that loads a model. The tables were read off the releases' CPU wheels."""

from __future__ import annotations

from onnx_ir import Node

from onnxopt.graph.model import Model
from onnxopt.graph.nodes import MICROSOFT, operand

# The releases that were tried.
OLDEST, NEWEST = "1.16", "1.32"
# For each release that raised one of them: the newest IR version, opset and ai.onnx.ml opset that it takes.
_LIMITS = {
    OLDEST: (9, 19, 3),
    "1.17": (9, 20, 4),
    "1.18": (10, 21, 5),
    "1.21": (10, 22, 5),
    "1.23": (11, 23, 5),
    "1.24": (13, 25, 5),
    "1.25": (13, 26, 5),
    "1.32": (14, 28, 5),
}
# The com.microsoft ops that got their CPU kernel after OLDEST.
_NEW_OPS = {
    "1.17": "MatMulBnb4 MatMulNBits RotaryEmbedding SkipSimplifiedLayerNormalization WhisperBeamSearch",
    "1.18": "GroupQueryAttention",
    "1.19": "SparseAttention",
    "1.20": "DecoderMaskedMultiHeadAttention DynamicTimeWarping GatherBlockQuantized UnfoldTensor",
    "1.23": "QMoE",
    "1.24": "MoE",
    "1.26": "CausalConvWithState LinearAttention",
    "1.29": "MRotaryEmbedding",
    "1.30": "EngramGate GatedAdd GatedRMSNorm LinearAttentionGate NGramHashMapping",
    "1.31": "BranchwiseRMSNorm HyperConnectionPostMix HyperConnectionPreMix "
    "ScaledSiLU VarlenNGramHashMapping",
    "1.32": "GatedDeltaNet GatherPacked MoEGroupRouter VarlenCausalConvWithState",
}
_SINCE = {op: release for release, ops in _NEW_OPS.items() for op in ops.split()}
_EIGHT_BIT_BLOCKS, _FUSED_HARD_SWISH = "1.22", "1.30"


def oldest_runtime(model: Model) -> str | None:
    """None if the model is newer than every release that we know of."""
    needs = (model.ir.ir_version, model.opset, model.ir.opset_imports.get("ai.onnx.ml", 0))
    for release, limits in _LIMITS.items():
        if all(need <= limit for need, limit in zip(needs, limits, strict=True)):
            releases = {release, *(_since(node) for node in model.nodes() if node.domain == MICROSOFT)}
            return max(releases, key=lambda each: tuple(map(int, each.split("."))))
    return None


def _since(node: Node) -> str:
    if operand(node, "activation") == "HardSwish":
        return _FUSED_HARD_SWISH
    if node.op_type == "MatMulNBits" and operand(node, "bits") == 8:
        return _EIGHT_BIT_BLOCKS
    return _SINCE.get(node.op_type, OLDEST)
