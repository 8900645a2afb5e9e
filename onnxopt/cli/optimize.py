from __future__ import annotations

from pathlib import Path
from typing import Any, get_args

import click

from onnxopt.cli.common import parse_names, parse_shapes, working
from onnxopt.options import IoLayout, IoPrecision, Options, PrecisionName, Target

_PATH = click.Path(path_type=Path)


@click.command()
@click.argument("source", metavar="IN", type=_PATH)
@click.argument("output", metavar="OUT", type=_PATH)
@click.option(
    "--target",
    type=click.Choice(get_args(Target)),
    default=Options.target,
    show_default=True,
    help="ort-cpu may use ONNX Runtime's own ops. portable keeps to standard ops, for any runtime.",
)
@click.option(
    "--sample",
    "samples",
    type=_PATH,
    multiple=True,
    help="Real inputs: an .npz keyed by input name, or a folder of them.",
)
@click.option(
    "--shape",
    "shapes",
    metavar="NAME:1,3,640,640",
    multiple=True,
    callback=parse_shapes,
    help="The size to check and time at. The model stays dynamic.",
)
@click.option(
    "--threads", type=int, metavar="N", help="Threads to tune and time for.  [default: ONNX Runtime's own]"
)
@click.option(
    "--tune",
    type=float,
    metavar="SECONDS",
    help="Time allowed for measured choices; 0 for none.  [default: 30]",
)
@click.option(
    "--plan",
    type=_PATH,
    metavar="FILE",
    help="Replay the decisions in an earlier JSON report, with no tuning.",
)
@click.option("--low-memory", is_flag=True, help="No choice that enlarges the weights or the peak memory.")
@click.option(
    "--fix-shape",
    "fix_shapes",
    metavar="NAME:1,3,64,64",
    multiple=True,
    callback=parse_shapes,
    help="Make an input static.",
)
@click.option(
    "--outputs", metavar="A,B", multiple=True, callback=parse_names, help="Cut the graph at these values."
)
@click.option("--opset", type=int, metavar="N", help="Convert the model to this opset.")
@click.option(
    "--external-data/--no-external-data",
    default=None,
    help="Store the weights in a file beside OUT, or inside it.  [default: as IN does]",
)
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
    help="Relative L2 error allowed on each output.  [default: fp16 0.01, int8 0.05]",
)
@click.option("--metric", metavar="MODULE:FUNCTION", help="Your own measure of error, for int8.")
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
@click.option("--only", metavar="RULE", multiple=True, help="Run only this rule or family.")
@click.option("--skip", metavar="RULE", multiple=True, help="Leave out this rule or family.")
@click.option(
    "--keep", metavar="VALUE", multiple=True, help="An inner value that must survive under its name."
)
@click.option(
    "--freeze-initializers", is_flag=True, help="Treat weights that are also listed as inputs as constants."
)
@click.option(
    "--report",
    "reports",
    type=_PATH,
    metavar="FILE",
    multiple=True,
    help="Write the full report to a .json file.",
)
@click.option(
    "--no-verify",
    "verify",
    is_flag=True,
    flag_value=False,
    default=True,
    help="Skip the final check and timing.",
)
def optimize(source: Path, output: Path, reports: tuple[Path, ...], **options: Any) -> None:
    """Rewrite the model IN, prove that the result is the same and time it, and write it to OUT.

    Exits with 0 when OUT is written, 1 when a check failed, and 2 on bad input.
    """
    with working() as progress:
        from rich.console import Console

        from onnxopt import api
        from onnxopt.report import files, terminal

        for path in reports:
            files.check_report_path(path)
        report = api.optimize(source, output, progress=progress, **options).report
        for path in reports:
            files.write_report(report, path)
    Console().print(terminal.render(report))
