"""What a command prints: its result on stdout, and progress and errors on stderr."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Self

import click

from onnxopt.cli import config
from onnxopt.cli.startup import import_quickly, stopping_tidily
from onnxopt.errors import BadInput, OnnxoptError
from onnxopt.text import printable

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

    from onnxopt.report.document import Document

_INTERRUPTED = 130
# A log is not wrapped to any screen.
_LOG_WIDTH = 1000


@dataclass(frozen=True)
class Output:
    as_json: bool = False
    quiet: bool = False
    verbose: bool = False

    @classmethod
    def take_from(cls, flags: dict[str, Any]) -> Self:
        """Leaves the flags that are the API's."""
        return cls(flags.pop("as_json"), flags.pop("quiet"), flags.pop("verbose"))

    def show(self, result: Document, screen: RenderableType) -> None:
        if self.as_json:
            click.echo(result.to_json(), nl=False)
        elif not self.quiet:
            print_screen(screen)

    @contextlib.contextmanager
    def working(self, *, runs_models: bool = True) -> Iterator[Callable[[str], None]]:
        """Show progress, and turn whatever goes wrong into one message and an exit code."""
        if not self.quiet and (used := click.get_current_context().meta.get(config.USED)):
            click.echo(used, err=True)
        from onnxopt.runtime.process import starting_early

        try:
            with (
                stopping_tidily(),
                self._progress() as progress,
                starting_early() if runs_models else contextlib.nullcontext(),
            ):
                import_quickly()
                yield progress
        except OnnxoptError as error:
            fail(str(error), error.exit_code)
        except KeyboardInterrupt:
            fail("Interrupted.", _INTERRUPTED)
        except OSError as error:
            fail(f"{error.filename or 'The system'}: {error.strerror or error}.", BadInput.exit_code)
        except MemoryError:
            fail("Out of memory. Try a smaller --shape, or --no-verify --tune 0.", BadInput.exit_code)
        except Exception as error:
            if self.verbose:
                raise
            place = traceback.extract_tb(error.__traceback__)[-1]
            fail(
                f"A bug in onnxopt: {error!r} at {place.filename}:{place.lineno}. --verbose has the details."
            )

    @contextlib.contextmanager
    def _progress(self) -> Iterator[Callable[[str], None]]:
        if self.verbose:
            started = time.perf_counter()
            yield lambda text: tell(f"{time.perf_counter() - started:6.1f} s  {text}")
        elif self.quiet or not sys.stderr.isatty():
            yield lambda _: None
        else:
            from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

            columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
            with Progress(*columns, console=_console(stderr=True), transient=True) as display:
                task = display.add_task("Starting")
                yield lambda text: display.update(task, description=printable(text))


def fail(message: str, exit_code: int = 1) -> NoReturn:
    tell(f"Error: {message}", "red")
    raise click.exceptions.Exit(exit_code)


def print_screen(screen: RenderableType) -> None:
    console = _console(stderr=False)
    with console.capture() as captured:
        console.print(screen)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()), color=True)


def tell(text: str, style: str = "") -> None:
    from rich.text import Text

    _console(stderr=True).print(Text(printable(text), style), soft_wrap=True)


def _console(*, stderr: bool) -> Console:
    from rich.console import Console

    is_screen = (sys.stderr if stderr else sys.stdout).isatty() or "COLUMNS" in os.environ
    return Console(
        stderr=stderr,
        width=None if is_screen else _LOG_WIDTH,
        color_system=None if os.environ.get("NO_COLOR") else "auto",
    )
