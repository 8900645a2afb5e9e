"""python -m scripts.bench [MODEL ...] [OPTIONS]"""

import dataclasses
import shlex
from pathlib import Path

import click
from rich.console import Console

from onnxopt.report.data import Environment
from onnxopt.runtime.process import Runtime
from scripts.bench.contest import contest
from scripts.bench.isolation import Failure
from scripts.bench.suites import SUITES, Settings, Suite
from scripts.bench.tables import means_table, results_table
from scripts.corpus.build import build
from scripts.files import CACHE, whole
from scripts.manifest import Model, select
from scripts.options import models_argument


@click.command(context_settings={"show_default": True})
@models_argument
@click.option("--suite", "suite_name", type=click.Choice(SUITES), default="default", help="The comparison.")
@click.option("--tool", "tools", multiple=True, help="Run only this one of the suite's tools; repeatable.")
@click.option("--threads", type=click.IntRange(min=1), default=1, help="Threads to tune and time for.")
@click.option("--flags", default="", help="More flags for onnxopt, in one string: --flags '--tune 0'.")
@click.option("--seconds", type=click.FloatRange(min=0), default=10.0, help="Time spent timing each model.")
@click.option("--time-other-size", is_flag=True, help="Time at the second size; onnxopt tunes for the first.")
@click.option("--redo", is_flag=True, help="Run the peers again instead of reusing their results.")
@click.option("--markdown", type=Path, help="Where to write the tables.  [default: .cache/bench/SUITE.md]")
def main(
    models: list[Model],
    suite_name: str,
    tools: tuple[str, ...],
    threads: int,
    flags: str,
    seconds: float,
    time_other_size: bool,
    redo: bool,
    markdown: Path | None,
) -> None:
    """Benchmark onnxopt beside its peers.

    MODELS are names or groups from models/corpus.toml, "core" for the 15 (the default), or "all".
    """
    suite = _with_only(tools, SUITES[suite_name])
    settings = Settings(threads, shlex.split(flags), seconds, redo, time_other_size)
    contests = []
    for model in models or select([suite.models]):
        click.echo(f"{model.name} ...", err=True)
        build([model])
        try:
            contests.append(contest(model, suite, settings))
        except Failure as failure:
            click.echo(f"{model.name} is left out, as it could not be measured: {failure}", err=True)
    if not contests:
        raise click.ClickException("nothing was measured")

    heading = _heading(suite_name, settings)
    tables = results_table(contests), means_table(contests)
    console = Console()
    if not console.is_terminal:
        console.width = 130  # a pipe is taken for 80 columns, which would fold the cells
    console.print(heading, *(table.for_terminal() for table in tables), markup=False, highlight=False)
    markdown = markdown or CACHE / "bench" / f"{suite_name}.md"
    with whole(markdown) as draft:
        draft.write_text("\n\n".join([heading, *(table.as_markdown() for table in tables)]) + "\n", "utf-8")
    click.echo(f"As Markdown: {markdown}")


def _with_only(tools: tuple[str, ...], suite: Suite) -> Suite:
    contenders = {contender.name: contender for contender in suite.contenders}
    if not contenders.keys() >= set(tools):
        raise click.BadParameter(f"this suite has {', '.join(contenders)}", param_hint="--tool")
    chosen = tuple(contender for name, contender in contenders.items() if not tools or name in tools)
    return dataclasses.replace(suite, contenders=chosen)


def _heading(suite_name: str, settings: Settings) -> str:
    """What the figures hold for."""
    with Runtime() as runtime:
        here = Environment.here(runtime, settings.threads)
    facts = [
        f"Suite {suite_name}",
        f"ONNX Runtime {here.onnxruntime}",
        f"{here.cpu}, {settings.threads} of {here.cores} threads",
        "timed at the second size" if settings.time_other_size else "",
        f"onnxopt with {shlex.join(settings.flags)}" if settings.flags else "",
    ]
    return "; ".join(filter(None, facts)) + "."


if __name__ == "__main__":
    main()
