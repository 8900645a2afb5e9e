"""Conversions to narrower numbers, inside an error budget that is measured."""

from __future__ import annotations

from onnxopt.job import Job
from onnxopt.search.converter import Converter
from onnxopt.search.fp16 import Half
from onnxopt.search.int8 import Int8


def converter_for(job: Job) -> Converter:
    precision = job.options.precision_spec
    if precision.is_quantized:
        return Int8(job)
    return Half(job) if precision.stores_fp16 else Converter(job)
