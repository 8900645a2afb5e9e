from __future__ import annotations

from onnxopt.errors import BadInput
from onnxopt.precision.base import Precision
from onnxopt.rewrite.driver import Driver


class Half(Precision):
    def convert(self, driver: Driver) -> None:
        raise BadInput("This precision is not implemented yet.")
