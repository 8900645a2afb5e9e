"""Conversions that change a model's interface, on request. Each is made at load, before any rule."""

from __future__ import annotations

from onnxopt.interface.broadcast import Broadcast
from onnxopt.interface.conversion import Conversion
from onnxopt.interface.io_layout import IoLayout
from onnxopt.interface.io_precision import IoPrecision
from onnxopt.interface.narrowing import CutAtOutputs, FixShapes
from onnxopt.interface.opset import ChangeOpset
from onnxopt.interface.positions import LastPosition, ZeroPadding
from onnxopt.options import Options


def conversions(options: Options) -> list[Conversion]:
    """The conversions that the options ask for, in the order in which they are made."""
    wanted = (
        (FixShapes, options.fix_shapes),
        (CutAtOutputs, options.outputs),
        (ChangeOpset, options.opset is not None),
        (ZeroPadding, options.zero_padding is not None),
        (LastPosition, options.last_position),
        (Broadcast, options.broadcast),
        (IoLayout, options.io_layout != "keep"),
        (IoPrecision, options.io_precision != "keep"),
    )
    return [conversion(options) for conversion, is_asked in wanted if is_asked]
