"""The commands that look at models from any tool, and change none."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

import onnxopt
from onnxopt.cli import flags
from onnxopt.cli.output import Output, fail, print_screen


@click.command(short_help="Check that two models give the same outputs.")
@click.argument("a", type=flags.PATH)
@click.argument("b", type=flags.PATH)
@flags.inputs
@flags.provider
@click.option("--rtol", type=float, metavar="R", help="Allow each element to be off by this share of A's.")
@click.option("--atol", type=float, metavar="D", help="Allow each element to be off by this much more.")
@click.option("--max-error", type=float, metavar="E", help="Allow each output this relative L2 error.")
@flags.common
def verify(a: Path, b: Path, **options: Any) -> None:
    """Check that the model B gives the outputs of A, and if not, name the first value that differs.

    By default only rounding error is allowed. Exits with 0 when they are the same, 1 when they are not
    shown to be, and 2 on bad input.
    """
    output = Output.take_from(options)
    with output.working() as progress:
        from onnxopt.cli import screens

        result = onnxopt.verify(a, b, progress=progress, **options)
    output.show(result, screens.verification(result))
    if not result:
        fail(f"{b} {'differs from' if result.outcome == 'different' else 'is not shown to equal'} {a}.")


@click.command(short_help="Time models side by side.")
@click.argument("models", metavar="A [B ...]", type=flags.PATH, nargs=-1, required=True)
@flags.inputs
@flags.threads
@flags.provider
@click.option(
    "--seconds", type=float, metavar="S", default=3.0, show_default=True, help="Time to spend timing."
)
@click.option("--profile", is_flag=True, help="Also show where the time goes, by op and by node.")
@flags.common
def bench(models: tuple[Path, ...], **options: Any) -> None:
    """Time the models in turns, and give each one's latency, load time and peak memory."""
    output = Output.take_from(options)
    with output.working() as progress:
        from onnxopt.cli import screens

        result = onnxopt.bench(*models, progress=progress, **options)
    output.show(result, screens.benchmark(result, output.verbose))


@click.command(short_help="Compare the graphs and weights of two models.")
@click.argument("a", type=flags.PATH)
@click.argument("b", type=flags.PATH)
@flags.common
def diff(a: Path, b: Path, **options: Any) -> None:
    """Show how B differs from A in its interface, op counts, weights and nodes. Neither is run."""
    output = Output.take_from(options)
    with output.working(runs_models=False):
        from onnxopt.cli import screens

        result = onnxopt.diff(a, b)
    output.show(result, screens.difference(result, output.verbose))


@click.command(short_help="Describe a model, and what optimize would try.")
@click.argument("model", type=flags.PATH)
@flags.inputs
@flags.target
@flags.common
def inspect(model: Path, **options: Any) -> None:
    """Show a model's inputs, outputs, opsets, ops, parameters and FLOPs, and what optimize would try."""
    output = Output.take_from(options)
    with output.working() as progress:
        from onnxopt.cli import screens

        result = onnxopt.inspect(model, progress=progress, **options)
    output.show(result, screens.inspection(result, output.verbose))


@click.command(short_help="List the rules.")
@flags.as_json
def rules(as_json: bool) -> None:
    """List the rules by family. --only and --skip take the name of either."""
    from onnxopt.cli import screens

    found = onnxopt.list_rules()
    if as_json:
        click.echo(json.dumps([vars(rule) for rule in found], indent=1))
    else:
        print_screen(screens.rule_list(found))
