"""Conversions to narrower numbers, inside an error budget that is measured."""

from __future__ import annotations

from onnxopt.job import Job
from onnxopt.search.converter import Precision
from onnxopt.search.fp16 import Half
from onnxopt.search.int8 import Int8


def precision_for(job: Job) -> Precision:
    kinds = {"fp32": Precision, "fp16": Half, "fp16-weights": Half, "int8": Int8}
    return kinds[job.options.precision](job)
