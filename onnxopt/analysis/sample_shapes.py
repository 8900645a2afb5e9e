"""The shapes that values have on the tuner's sample, for choice rules to consult."""

from __future__ import annotations

from onnx_ir import Value

from onnxopt.rewrite import Builder

# The key in `Builder.memo` under which the tuner offers the shape that a value has on its sample.
SAMPLE_SHAPE = "sample shape"


def sample_shape(g: Builder, value: Value) -> tuple[int, ...] | None:
    """The value's shape on the tuner's sample, or None outside tuning.

    It serves to rule out hopeless variants. A patch must be right at any size.
    """
    return g.memo[SAMPLE_SHAPE](value) if SAMPLE_SHAPE in g.memo else None
