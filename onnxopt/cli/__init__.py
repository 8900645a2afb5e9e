"""The commands: they parse, call the API and print. What is slow to import is imported when it is needed."""

import click

from onnxopt.cli.optimize import optimize
from onnxopt.cli.rules import rules


@click.group(commands=[optimize, rules], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="onnxopt")
def main() -> None:
    """Make ONNX models faster under ONNX Runtime, with proof that their outputs are the same."""
