"""The `optimize` command."""

from __future__ import annotations

from pathlib import Path
from typing import Any, get_args

import click

import onnxopt
from onnxopt.cli import flags
from onnxopt.cli.output import Output, fail, tell
from onnxopt.options import IoLayout, IoPrecision, PrecisionName
from onnxopt.text import counted

_HEADINGS = {
    "--sample": "How the model is run",
    "--target": "What may change",
    "--tune": "Measured choices",
    "--fix-shape": "Another interface",
    "--precision": "Narrower numbers",
    "--report": "Results",
}


@click.command(
    cls=flags.Sectioned, headings=_HEADINGS, short_help="Make a model faster, and prove it the same."
)
@click.argument("source", metavar="IN", type=flags.PATH)
@click.argument("destination", metavar="[OUT]", type=flags.PATH, required=False)
@flags.inputs
@flags.threads
@flags.provider
@flags.target
@click.option(
    "--only",
    metavar="RULE",
    multiple=True,
    shell_complete=flags.complete_rule,
    help="Run only this rule or family.",
)
@click.option(
    "--skip",
    metavar="RULE",
    multiple=True,
    shell_complete=flags.complete_rule,
    help="Leave out this rule or family.",
)
@click.option(
    "--rules", metavar="MODULE", multiple=True, help="Rules of your own: a .py file, or a module's name."
)
@click.option(
    "--keep", metavar="VALUE", multiple=True, help="An inner value that must survive under its name."
)
@click.option(
    "--freeze-initializers", is_flag=True, help="Treat weights that are also listed as inputs as constants."
)
@click.option(
    "--external-data/--no-external-data",
    default=None,
    help="Store the weights in a file beside OUT, or inside it.  [default: as IN does]",
)
@click.option(
    "--tune",
    type=float,
    metavar="SECONDS",
    help="Time allowed for measured choices; 0 for none.  [default: 30; for int8 and int4, 120]",
)
@click.option(
    "--plan",
    type=flags.PATH,
    metavar="FILE",
    help="Replay the decisions in an earlier JSON report, with no tuning.",
)
@click.option("--low-memory", is_flag=True, help="No choice that enlarges the weights or the peak memory.")
@click.option(
    "--fix-shape",
    "fix_shapes",
    metavar="NAME:1,3,64,64",
    multiple=True,
    callback=flags.parse_shapes,
    help="Make an input static.",
)
@click.option(
    "--outputs",
    metavar="A,B",
    multiple=True,
    callback=flags.parse_names,
    help="Cut the graph at these values.",
)
@click.option("--opset", type=int, metavar="N", help="Convert the model to this opset.")
@click.option(
    "--io-layout",
    type=click.Choice(get_args(IoLayout)),
    default="keep",
    help="nchw makes image inputs and outputs channels first.",
)
@click.option(
    "--broadcast",
    metavar="NAME",
    multiple=True,
    help="An input that repeats across the batch, and is to be passed once.",
)
@click.option("--batch-size", type=int, metavar="N", help="The batch for --broadcast, where it is static.")
@click.option(
    "--broadcast-fp16",
    is_flag=True,
    help="Round what is broadcast to fp16, for a split between host and accelerator.",
)
@click.option(
    "--zero-padding",
    metavar="MASK",
    help="Let the outputs be 0 at the tokens where this input is 0, so that padding is not computed.",
)
@click.option(
    "--last-position",
    metavar="OUTPUT",
    multiple=True,
    help="An output, such as a decoder's logits, of which only the last token is computed.",
)
@click.option(
    "--precision",
    type=click.Choice(get_args(PrecisionName)),
    default="fp32",
    show_default=True,
    help="Narrower numbers, inside the error budget.",
)
@click.option(
    "--max-error",
    type=float,
    metavar="E",
    help="Relative L2 error allowed on each output.  [default: fp16 0.01, int8 0.05, int4 0.4]",
)
@click.option(
    "--metric",
    metavar="NAME",
    help="What --max-error bounds in int8 and int4: top1, cosine, kl, iou or MODULE:FUNCTION.",
)
@click.option(
    "--io-precision",
    type=click.Choice(get_args(IoPrecision)),
    default="keep",
    help="fp16 makes the inputs and outputs fp16 too.",
)
@click.option(
    "--keep-fp32", metavar="OP_OR_NODE", multiple=True, help="An op type or a node that stays in fp32."
)
@click.option("--require-fp16", is_flag=True, help="Fail if anything has to stay in fp32.")
@click.option(
    "--report",
    "reports",
    type=flags.PATH,
    metavar="FILE",
    multiple=True,
    help="Write the full report to a .json, .md or .html file.",
)
@click.option("--min-speedup", type=float, metavar="X", help="Fail if the result is not this much faster.")
@click.option("--dry-run", is_flag=True, help="Do everything but write OUT, which may then be left out.")
@click.option("--verify/--no-verify", default=True, help="Do or skip the final check and timing.")
@flags.common
def optimize(source: Path, destination: Path | None, **options: Any) -> None:
    """Rewrite the model IN, prove that the result is the same and time it, and write it to OUT.

    If IN is a folder, each .onnx file under it is optimized into the folder OUT, and other files are copied.

    Exits with 0 when OUT is written, 1 when a check or the gate failed, and 2 on bad input.
    A flag that takes a name or a path may be repeated.
    """
    if destination is None and not options["dry_run"]:
        raise click.UsageError("Give OUT, the file to write, or pass --dry-run.")
    output = Output.take_from(options)
    options["profile"] = output.as_json or output.verbose
    (_optimize_folder if source.is_dir() else _optimize_file)(source, destination, output, options)


def _optimize_folder(source: Path, destination: Path | None, output: Output, options: dict[str, Any]) -> None:
    with output.working() as progress:
        from onnxopt.cli import screens

        result = onnxopt.optimize_folder(source, destination, progress=progress, **options)
    output.show(result, screens.folder(result, output.verbose))
    if failed := [entry for entry in result.models if entry.error is not None]:
        for entry in failed:
            tell(f"{entry.path}: {entry.error}", "red")
        count = f"{len(failed)} of {counted(len(result.models), 'model')}"
        fail(f"{count} could not be optimized.", max(entry.exit_code for entry in failed))


def _optimize_file(source: Path, destination: Path | None, output: Output, options: dict[str, Any]) -> None:
    failure = None
    with output.working() as progress:
        from onnxopt.report import terminal

        try:
            report = onnxopt.optimize(source, destination, progress=progress, **options).report
        except onnxopt.GateFailed as error:
            report, failure = error.report, error
    output.show(report, terminal.render(report, verbose=output.verbose))
    if failure is not None:
        fail(str(failure), failure.exit_code)
