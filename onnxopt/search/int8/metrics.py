"""Measures of error that say what a task cares about: four built-in ones, and the user's own."""

from __future__ import annotations

import math
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxopt.errors import BadInput
from onnxopt.graph.values import Array
from onnxopt.precision import METRIC_BUDGETS
from onnxopt.runtime.process import Feed

_METRIC_FORM = "It is called with two dicts of outputs by name, the original's first, and returns an error."
_HOW_TO_NAME = f"Give one of {', '.join(METRIC_BUDGETS)}, or MODULE:FUNCTION, importable from here."
_TINY = 1e-12


@dataclass(frozen=True)
class Metric:
    """An error for one sample, from the original's outputs and another model's."""

    name: str
    error: Callable[[Feed, Feed], float]
    # For a share of wrong decisions: how many of them the original's outputs hold.
    decisions: Callable[[Feed], int] | None = None


def load_metric(given: str | Callable[..., float] | None) -> Metric | None:
    """The metric that `--metric` names. Raises BadInput if there is none such."""
    if given is None:
        return None
    if not isinstance(given, str):
        return _users(given)
    if given in METRIC_BUDGETS:
        return _built_in(given)
    sys.path.insert(0, str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(given)
    except Exception as failure:  # Importing runs the user's code.
        raise BadInput(f"Cannot load the metric {given!r}: {failure}. {_HOW_TO_NAME}") from failure
    finally:
        sys.path.pop(0)
    if not callable(found):
        raise BadInput(f"The metric {given!r} is no function. {_HOW_TO_NAME} {_METRIC_FORM}")
    return _users(found)


def fitting_metric(outputs: Feed) -> Metric | None:
    """The built-in metric that suits the first of the original's outputs, if that holds floats."""
    name, data = next(iter(outputs.items()))
    if not (isinstance(data, np.ndarray) and data.dtype.kind == "f" and data.size):
        return None
    are_logits = "logit" in name.lower()
    if not (are_logits or _are_probabilities(_vectors(data))):
        return _built_in("cosine")
    if data.ndim >= 4:
        return _built_in("iou")
    return _built_in("kl" if are_logits and data.ndim == 3 else "top1")


def _users(function: Callable[..., float]) -> Metric:
    def error(wanted: Feed, got: Feed) -> float:
        try:
            found = float(function(wanted, got))
        except Exception as failure:  # It is the user's code.
            raise BadInput(f"The metric failed with {failure!r}. {_METRIC_FORM}") from failure
        return math.inf if math.isnan(found) else found

    return Metric("the given metric", error)


def _built_in(name: str) -> Metric:
    """A metric of the first output. The others are mostly state, such as a decoder's cache."""
    measure = {"top1": _top1, "cosine": _cosine, "kl": _kl, "iou": _iou}[name]
    kinds = "fiub" if name in ("top1", "iou") else "f"

    def first(outputs: Feed) -> Array:
        output, data = next(iter(outputs.items()))
        if not isinstance(data, np.ndarray) or data.dtype.kind not in kinds:
            raise BadInput(
                f"--metric {name} judges the first output, and cannot use what {output} holds. "
                "Choose another metric, or give MODULE:FUNCTION."
            )
        return data

    def error(wanted: Feed, got: Feed) -> float:
        want, result = first(wanted), first(got)
        if want.shape != result.shape or not np.array_equal(np.isfinite(want), np.isfinite(result)):
            return math.inf
        return measure(want, result) if want.size else 0.0

    def decisions(outputs: Feed) -> int:
        data = first(outputs)
        return _labels(data, data).size if data.size else 0

    return Metric(name, error, decisions if name == "top1" else None)


def _top1(want: Array, got: Array) -> float:
    """The share of positions whose best class has changed."""
    return float((_labels(want, want) != _labels(got, want)).mean())


def _cosine(want: Array, got: Array) -> float:
    """The mean over positions of 1 − the cosine between the two vectors."""
    if want.ndim and _vectors(want).shape[1] == 1:  # A map of scores is one vector.
        want, got = want.reshape(1, -1), got.reshape(1, -1)
    a, b = (
        side / np.maximum(np.linalg.norm(side, axis=1, keepdims=True), _TINY)
        for side in map(_vectors, (want, got))
    )
    return float(np.square(a - b).sum(1).mean() / 2)


def _kl(want: Array, got: Array) -> float:
    """The mean over positions of the Kullback-Leibler divergence from the original, in nats."""
    are_probabilities = _are_probabilities(_vectors(want))
    p, q = (_log_probabilities(_vectors(side), are_probabilities) for side in (want, got))
    return max(0.0, float((np.exp(p) * (p - q)).sum(1).mean()))


def _iou(want: Array, got: Array) -> float:
    """1 − the mean over classes of the masks' intersection over union. Of two classes, one is background."""
    a, b = _labels(want, want), _labels(got, want)
    classes = np.union1d(a, b)
    if np.isin(classes, (0, 1)).all():
        classes = classes[classes == 1]
    overlaps = [((a == each) & (b == each)).sum() / ((a == each) | (b == each)).sum() for each in classes]
    return 1 - float(np.mean(overlaps)) if overlaps else 0.0


def _vectors(data: Array) -> Array:
    """[position, class]. The classes are the last axis, or in an image the shorter of axis 1 and the last."""
    data = np.atleast_1d(data)
    axis = 1 if data.ndim >= 4 and data.shape[1] <= data.shape[-1] else -1
    return np.asarray(np.nan_to_num(np.moveaxis(data, axis, -1).reshape(-1, data.shape[axis])), np.float64)


def _are_probabilities(vectors: Array) -> bool:
    if vectors.min() < 0 or vectors.max() > 1:
        return False
    return vectors.shape[1] == 1 or bool(np.allclose(vectors.sum(1), 1, atol=0.01))


def _labels(data: Array, original: Array) -> Array:
    """The class at each position. A lone score is cut at 0.5 if it is a probability, and otherwise at 0."""
    if data.dtype.kind != "f":
        return data.ravel()
    vectors = _vectors(data)
    if vectors.shape[1] > 1:
        return np.asarray(vectors.argmax(1))
    return (vectors[:, 0] > (0.5 if _are_probabilities(_vectors(original)) else 0)).astype(np.int64)


def _log_probabilities(vectors: Array, are_probabilities: bool) -> Array:
    if vectors.shape[1] == 1:
        vectors = np.hstack([vectors, 1 - vectors if are_probabilities else np.zeros_like(vectors)])
    logits = np.log(np.maximum(vectors, _TINY)) if are_probabilities else vectors
    shifted = logits - logits.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))
