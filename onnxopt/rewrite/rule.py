"""The `rule` decorator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxopt.rewrite.patch import Outcome
from onnxopt.rewrite.pattern import Op
from onnxopt.target import Stage

# The family of the rules that users write.
CUSTOM = "custom"


@dataclass(frozen=True, eq=False)
class Rule:
    """A function that proposes a patch, and the patterns at whose matches it is called."""

    name: str
    family: str
    doc: str
    stage: Stage
    patterns: tuple[Op, ...]
    function: Callable[..., Outcome]
    # The forms that a choice can take. Its function is told which to build, as `variant`.
    variants: tuple[str, ...] = ()
    # Whether its patches are free of the limits on the growth of the file.
    may_grow: bool = False
    # Whether its patches carry a NaN, or the rounding error of a huge value, to results that the old nodes
    # keep it from. Such a choice runs behind a guard on the size of the input's values.
    spreads: bool = False

    @property
    def summary(self) -> str:
        return self.doc.partition("\n")[0]


def rule(
    *patterns: Op,
    stage: Stage = Stage.SIMPLIFY,
    variants: Sequence[str] = (),
    may_grow: bool = False,
    spreads: bool = False,
) -> Callable[[Callable[..., Outcome]], Rule]:
    """Make a rule of a function, which is called with a Builder and the captures of any of the patterns.

    The function's name is the rule's, its folder names the family, and its docstring is the manual.
    """

    if not patterns or not all(isinstance(pattern, Op) for pattern in patterns):
        raise TypeError('a rule needs one or more patterns, as in @rule(op("Relu", "x"))')

    def decorate(function: Callable[..., Outcome]) -> Rule:
        family = function.__module__.removeprefix("onnxopt.rules.").partition(".")[0]
        return Rule(
            function.__name__,
            family,
            inspect.getdoc(function) or "",
            stage,
            patterns,
            function,
            tuple(variants),
            may_grow or stage.is_measured or stage is Stage.CONVERT,
            spreads,
        )

    return decorate
