"""Conversions to narrower numbers, inside an error budget that is measured."""

from __future__ import annotations

from onnxopt.job import Job
from onnxopt.precision.base import Precision
from onnxopt.precision.half import Half
from onnxopt.precision.int8 import Int8


def precision_for(job: Job) -> Precision:
    kinds = {"fp32": Precision, "fp16": Half, "fp16-weights": Half, "int8": Int8}
    return kinds[job.options.precision](job)
