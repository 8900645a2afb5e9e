from __future__ import annotations

from onnxopt.errors import BadInput
from onnxopt.graph.model import Model
from onnxopt.interface.conversion import Conversion


class IoPrecision(Conversion):
    def apply(self, model: Model) -> Model:
        raise BadInput("This option is not implemented yet.")
