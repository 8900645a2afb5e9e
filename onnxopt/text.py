"""Names and counts, as messages spell them."""

from __future__ import annotations

from collections.abc import Sequence


def printable(text: str) -> str:
    """Names come from the model's file, and may hold line breaks, escape codes or changes of direction."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shortened(text: str, most: int) -> str:
    """Names differ most at their ends, so the middle goes."""
    return text if len(text) <= most else f"{text[: most // 2 - 2]}...{text[-(most // 2 - 1) :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some(names: Sequence[str], most: int = 3, between: str = ", ") -> str:
    return between.join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
