"""What the commands share: argument types, progress, and errors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import click

from onnxopt.errors import OnnxoptError


def parse_shapes(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts:
        name, _colon, sizes = text.rpartition(":")  # The name may hold colons itself.
        parts = sizes.replace("x", ",").split(",") if sizes else []
        if not name or not all(part.strip().isdecimal() for part in parts):
            raise click.BadParameter(f"{text!r} is not of the form NAME:1,3,224,224.")
        shapes[name] = tuple(map(int, parts))
    return shapes


def parse_names(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> list[str]:
    return [name for text in texts for name in text.split(",")]


@contextlib.contextmanager
def working() -> Iterator[Callable[[str], None]]:
    """Show progress on a terminal, and turn our errors into one message and an exit code."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    try:
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as display:
            task = display.add_task("Starting")
            yield lambda text: display.update(task, description=text)
    except OnnxoptError as error:
        from onnxopt.report.terminal import plain

        console.print(plain(f"Error: {error}", "red"), soft_wrap=True)
        raise click.exceptions.Exit(error.exit_code) from None
