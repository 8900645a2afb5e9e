"""Conversions to narrower numbers, inside an error budget that is measured."""

from __future__ import annotations

from onnxopt.job import Job
from onnxopt.search.choices.tuner import Tuner
from onnxopt.search.converter import Converter
from onnxopt.search.fp16 import Fp16
from onnxopt.search.int8 import Int8
from onnxopt.search.plan import Plan


def converter_for(job: Job, tuner: Tuner, stored: Plan | None) -> Converter:
    """The converter for the job's precision. It replays the `stored` plan, if there is one."""
    precision = job.options.precision_spec
    if precision.is_quantized:
        return Int8(job, tuner, stored)
    return Fp16(job, stored) if precision.stores_fp16 else Converter(job)
