"""The failures that a user can act on. Each carries the command's exit code."""

import difflib
from collections.abc import Iterable

from onnxopt.text import some


class OnnxoptError(Exception):
    exit_code = 1


class CheckFailed(OnnxoptError):
    """A check or a gate failed, and nothing was written."""


class BadInput(OnnxoptError):
    """The model, a sample or an option cannot be used. The message names the cause and the way out."""

    exit_code = 2


def unknown_name(what: str, name: str, known: Iterable[str]) -> BadInput:
    names = list(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return BadInput(f"There is no {what} named {name!r}. Did you mean {nearest[0]!r}?")
    listed = some([repr(each) for each in names], 8)
    return BadInput(f"There is no {what} named {name!r}. Choose from: {listed or 'none'}.")
