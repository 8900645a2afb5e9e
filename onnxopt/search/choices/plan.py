"""The former place of the plan."""

from onnxopt.search.plan import ORIGINAL, Decision, Plan

Tuning = Plan
__all__ = ["ORIGINAL", "Decision", "Tuning"]
