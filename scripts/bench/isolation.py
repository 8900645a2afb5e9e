"""Calls a function in a fresh process, so that a result which crashes the runtime costs only its row."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

T = TypeVar("T")


class Failure(Exception):
    """Why a contender has no figures."""


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_call, function, *arguments).result()
        except BrokenProcessPool:
            raise Failure("the process crashed") from None


def _call(function: Callable[..., T], *arguments: Any) -> T:
    try:
        return function(*arguments)
    except Exception as error:  # ONNX Runtime's exceptions cannot be pickled
        raise Failure(str(error)) from None
