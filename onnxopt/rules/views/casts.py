from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir import Node, Value

from onnxopt.rewrite import Builder, Declined, Outcome, op, rule


def _holds(wide: ir.DataType | None, narrow: ir.DataType | None) -> bool:
    """Whether every value of the narrow type is one of the wide type."""
    if wide is None or narrow is None or not (_is_plain(wide) and _is_plain(narrow)):
        return False
    # NumPy calls int64 to float64 safe, though it rounds.
    rounds = narrow.is_integer() and wide.is_floating_point() and narrow.bitwidth >= wide.bitwidth
    return np.can_cast(narrow.numpy(), wide.numpy()) and not rounds


def _is_plain(dtype: ir.DataType) -> bool:
    return dtype.numpy().isbuiltin == 1 and dtype.numpy().kind in "biuf"


@rule(op("Cast", op("Cast", "x", name="inner", shared=True), name="outer"))
def merge_casts(g: Builder, outer: Node, inner: Node, x: Value) -> Outcome:
    """Cast(Cast(x)) = Cast(x), where the first Cast loses nothing."""
    middle, last = inner.outputs[0].dtype, outer.outputs[0].dtype
    if x.dtype is None or middle is None or last is None or not _is_plain(last):
        return None
    if not _holds(middle, x.dtype):
        return Declined("the first Cast may round or overflow")
    # A number that is out of range wraps from an integer, and does something else from a float.
    if (
        last.is_integer()
        and middle.is_floating_point()
        and x.dtype.is_integer()
        and not _holds(last, x.dtype)
    ):
        return Declined("the second Cast may overflow")
    return g.replace(x if last == x.dtype else g.op("Cast", x, like=outer))


@rule(op("CastLike", "x", "example", name="node"))
def cast_like(g: Builder, node: Node, x: Value, example: Value) -> Outcome:
    """CastLike(x, y) = Cast(x, to=the type of y)"""
    return None if example.dtype is None else g.replace(g.op("Cast", x, like=node, to=int(example.dtype)))
