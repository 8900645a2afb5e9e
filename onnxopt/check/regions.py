"""Checking each patch on its own inputs, for when a check from end to end cannot decide."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxopt.check.blank import shows_nothing
from onnxopt.check.compare import Difference, Tolerance, worst
from onnxopt.check.noise import explains
from onnxopt.check.trace import Trace
from onnxopt.graph.calls import draws_noise, runs_unknown_op
from onnxopt.rewrite.patch import Patch
from onnxopt.runtime.process import RunFailed

# A larger difference is a flip or a fault, however much a region magnifies rounding errors.
_MOST_ROUNDING = 1e-2


@dataclass
class RegionCheck:
    trace: Trace
    checked: int = 0
    unchecked: int = 0
    error: float = 0.0

    def problem(self, patch: Patch, *, is_exact: bool = True) -> str | None:
        """What is wrong with the patch, if anything."""
        model = self.trace.model
        nodes = [*patch.consumed, *patch.nodes, *filter(None, (v.producer() for v in patch.replacements))]
        problem, moved = None, list(patch.replacements)
        if not is_exact or runs_unknown_op(model, nodes) or draws_noise(model, nodes):
            self.unchecked += 1
        elif patch.replacements:  # Otherwise it only removes what nothing reads.
            problem = self._compare(patch)
            moved = [old for old, new in patch.replacements.items() if not self.trace.are_identical(old, new)]
        if problem is None:
            # Both sides of a later patch must start from the same numbers, to the last bit.
            self.trace.forget_after(moved)
        return problem

    def _compare(self, patch: Patch) -> str | None:
        olds, news = list(patch.replacements), list(patch.replacements.values())
        try:
            wanted = self.trace.data(olds)
        except RunFailed:
            self.unchecked += 1
            return None
        try:
            got = self.trace.data(news)
        except RunFailed as failure:
            return f"it does not run: {failure}"
        differences = [Tolerance().compare(a, b) for a, b in zip(wanted, got, strict=True)]
        if any(difference.problem for difference in differences):
            for old, difference, noise in zip(olds, differences, self._noise(patch, wanted), strict=True):
                if difference.problem and not (
                    difference.error <= _MOST_ROUNDING and explains(noise, difference)
                ):
                    return f"{old.name} {difference.problem}"
        if all(map(shows_nothing, wanted)):
            self.unchecked += 1
        else:
            self.checked += 1
        self.error = max(self.error, worst(differences).error)
        return None

    def _noise(self, patch: Patch, wanted: Sequence[Any]) -> list[Difference]:
        """How far the old nodes move their results when their own inputs are off by rounding errors."""
        try:
            moved = self.trace.perturbed_data(list(patch.replacements), list(patch.replacements.values()))
        except RunFailed:
            moved = list(wanted)
        return [Tolerance().compare(a, b) for a, b in zip(wanted, moved, strict=True)]
