"""The `record` command."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from onnxopt.cli import flags
from onnxopt.cli.output import fail, tell
from onnxopt.errors import BadInput
from onnxopt.recorder.settings import MOST_MEGABYTES, MOST_SAMPLES

# A terminal sends these to the program too, which decides what they mean.
_LEFT_TO_THE_PROGRAM = ("SIGINT", "SIGQUIT")
_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
# A shell's exit code for a program that a signal ended is this plus the signal's number.
_SIGNALLED = 128


@click.command(short_help="Run a program, and keep inputs of its models.")
@click.argument("folder", metavar="DIR", type=flags.PATH)
@click.argument("command", metavar="-- COMMAND ...", nargs=-1, required=True)
@click.option(
    "--max-samples", type=int, metavar="N", default=MOST_SAMPLES, show_default=True, help="For each model."
)
@click.option(
    "--max-megabytes",
    type=float,
    metavar="MB",
    default=MOST_MEGABYTES,
    show_default=True,
    help="For each model.",
)
@click.option("--quiet", "-q", is_flag=True, help="Print no summary.")
def record(folder: Path, command: Sequence[str], max_samples: int, max_megabytes: float, quiet: bool) -> None:
    """Run COMMAND, and keep inputs of each model that it runs with onnxruntime in DIR/STEM/*.npz.

    The program may live in another Python environment. Its output and its exit code stay its own.
    """
    from onnxopt.api.recording import open_recording

    try:
        with open_recording(folder, max_samples, max_megabytes) as (recording, settings):
            status = _run(command, os.environ | settings.environment(os.environ))
    except BadInput as error:
        fail(str(error), error.exit_code)
    for line in () if quiet else recording.lines():
        tell(line)
    raise click.exceptions.Exit(status if status >= 0 else _SIGNALLED - status)


def _run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    try:
        program = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise BadInput(
            f"Cannot run {command[0]}: {error.strerror}. Give a command, as in: -- python app.py"
        ) from None
    with contextlib.ExitStack() as stack:
        for number in signal.Signals:
            if number.name in _LEFT_TO_THE_PROGRAM:
                stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
            elif number.name in _PASSED_ON:
                earlier = signal.signal(number, lambda caught, _: program.send_signal(caught))
                stack.callback(signal.signal, number, earlier)
        return program.wait()
