"""Checking each patch on its own inputs, for when a check from end to end cannot decide."""

from __future__ import annotations

from dataclasses import dataclass

from onnxopt.rewrite.patch import Patch
from onnxopt.runtime.compare import Tolerance, worst
from onnxopt.runtime.process import RunFailed
from onnxopt.runtime.trace import Trace


@dataclass
class RegionCheck:
    trace: Trace
    checked: int = 0
    unchecked: int = 0
    error: float = 0.0

    def problem(self, patch: Patch) -> str | None:
        """What is wrong with the patch, if anything."""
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
        for old, difference in zip(olds, differences, strict=True):
            if difference.problem is not None:
                return f"{old.name} {difference.problem}"
        self.checked += 1
        self.error = max(self.error, worst(differences).error)
        return None
