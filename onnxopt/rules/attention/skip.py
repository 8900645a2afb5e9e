from __future__ import annotations

import numpy as np
from onnx_ir import Node

from onnxopt.graph.nodes import given_inputs, kind
from onnxopt.graph.values import FLOAT, dims, is_pinned, only_reader, rank, readers
from onnxopt.rewrite import Builder, Declined, Outcome, Stage, op, rule
from onnxopt.rules.attention.heads import as_biased
from onnxopt.rules.recognition.moments import NORMS, ROOTS, norms_at


@rule(op(ROOTS | NORMS, name="core"), stage=Stage.CHOICE)
def skip_norm(g: Builder, core: Node) -> Outcome:
    """norm(x + b + skip) = SkipLayerNormalization(x, skip, bias=b), and likewise for an RMS norm."""
    for norm in norms_at(core):
        add, count = norm.x.producer(), rank(norm.x)
        if add is None or kind(add) != "Add" or norm.x.dtype != FLOAT or count not in (2, 3):
            continue
        if norm.axes != (count - 1,) or (parameters := norm.parameters(norm.axes)) is None:
            continue
        scale, shift = (array.astype(np.float32) for array in parameters)
        if shift.any() and not norm.is_centred:
            continue
        x, skip = sorted(given_inputs(add), key=lambda v: as_biased(v) is None or only_reader(v) is not add)
        if not dims(x) == dims(skip) == dims(norm.x):
            return Declined("one of the two may be broadcast, which the kernel gets wrong")
        biased = as_biased(x) if only_reader(x) is add and x is not skip else None
        x, bias = (biased.x, biased.bias) if biased else (x, None)
        needs_sum = is_pinned(norm.x) or any(reader not in norm.nodes for reader in readers(norm.x))
        op_type = "SkipLayerNormalization" if norm.is_centred else "SkipSimplifiedLayerNormalization"
        vectors = (scale, shift) if norm.is_centred else (scale,)
        fused = g.node(
            f"com.microsoft.{op_type}",
            x,
            skip,
            *vectors,
            bias,
            outputs=4 if needs_sum else 1,
            epsilon=norm.epsilon,
        )
        for statistic in fused.outputs[1:3]:
            statistic.name = ""
        g.consume(add, *norm.nodes)
        sums = {norm.x: fused.outputs[3]} if needs_sum else {}
        return g.replace_values({norm.result: fused.outputs[0], **sums})
    return None
