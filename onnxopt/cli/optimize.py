from __future__ import annotations

from pathlib import Path
from typing import Any, get_args

import click

from onnxopt.cli.common import parse_shapes, working
from onnxopt.options import Options, Target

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
    default=Options.tune,
    show_default=True,
    help="Time allowed for measured choices; 0 for none.",
)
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
