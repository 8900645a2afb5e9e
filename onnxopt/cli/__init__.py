"""The commands: they parse, call the API and print. What is slow to import is imported when it is needed."""

import click

from onnxopt.cli.optimize import optimize
from onnxopt.cli.record import record
from onnxopt.cli.tools import bench, diff, inspect, rules, verify


def _print_version(context: click.Context, _: click.Parameter, is_asked: bool) -> None:
    if is_asked and not context.resilient_parsing:
        from importlib.metadata import version

        click.echo(
            f"onnxopt {version('onnxopt')} (onnxruntime {version('onnxruntime')}, onnx {version('onnx')})"
        )
        context.exit()


@click.group(
    "onnxopt",
    commands=[optimize, record, verify, bench, diff, inspect, rules],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="To begin: onnxopt optimize model.onnx faster.onnx",
)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_version,
    help="Show the versions of onnxopt and of the runtime, and exit.",
)
def main() -> None:
    """Make ONNX models faster under ONNX Runtime, with proof that their outputs are the same."""
