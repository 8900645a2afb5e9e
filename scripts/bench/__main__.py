"""python -m scripts.bench [MODEL ...] [OPTIONS]"""

import dataclasses
import json
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args

import click
from rich.console import Console

from onnxopt.report.data import Environment
from onnxopt.runtime.process import Runtime
from scripts.bench import results
from scripts.bench.contenders import Task, Tool
from scripts.bench.contest import Settings, Unmeasurable, contest
from scripts.bench.rows import Contest
from scripts.bench.suite import Suite
from scripts.bench.suites import SUITES
from scripts.bench.tables import by_group
from scripts.corpus.build import build, build_resized
from scripts.environments import module_command
from scripts.files import ROOT, whole
from scripts.manifest import Model, select
from scripts.options import models_argument

COUNT, SECONDS = click.IntRange(min=1), click.FloatRange(min=0, min_open=True)


@click.command(context_settings={"show_default": True})
@models_argument
@click.option("--suite", "suite_name", type=click.Choice(SUITES), default="default", help="The comparison.")
@click.option("--tool", "tools", multiple=True, help="Run only this one of the suite's tools; repeatable.")
@click.option("--threads", type=COUNT, default=1, help="Threads to tune and time for.")
@click.option("--time-threads", type=COUNT, help="Time on these threads what was tuned for --threads.")
@click.option("--flags", default="", help="More flags for onnxopt, in one string: --flags '--tune 0'.")
@click.option("--seconds", type=SECONDS, default=2.0, help="Time spent timing each model at each size.")
@click.option("--longest-run", type=SECONDS, default=3.0, help="Skip a further size that takes more seconds.")
@click.option("--jobs", type=COUNT, default=1, help="Tools to run at once. Timing always runs alone.")
@click.option(
    "--reuse",
    type=click.Choice(get_args(results.Reuse)),
    default="current",
    help="Which stored results to keep: those of the tools as they are now, of any version, or none.",
)
@click.option(
    "--step",
    type=click.Choice(["all", "tools", "timing", "tables"]),
    default="all",
    help="Only run the tools, only measure their stored results again, or only print what is stored.",
)
@click.option("--markdown", type=Path, help="Where to write the tables.  [default: .cache/bench/SUITE.md]")
@click.option("--plot", type=Path, help="Draw the speed-ups into this .svg or .png file.")
def main(
    models: list[Model],
    suite_name: str,
    tools: tuple[str, ...],
    threads: int,
    time_threads: int | None,
    flags: str,
    seconds: float,
    longest_run: float,
    jobs: int,
    reuse: results.Reuse,
    step: str,
    markdown: Path | None,
    plot: Path | None,
) -> None:
    """Benchmark onnxopt beside its peers. Results are stored, so a run that was stopped can be resumed.

    MODELS are names or groups from the manifests in models/, "core", "corpus", "zoo" or "all".
    Each suite has its own default.
    """
    suite = _with_only(tools, SUITES[suite_name])
    settings = Settings(threads, time_threads or threads, tuple(shlex.split(flags)), seconds, longest_run)
    models = models or select(suite.models.split())
    if step != "tables":
        models = _built(models, suite)
    if step in ("all", "tools"):
        _run_tools(suite.tools, [settings.task(model, suite) for model in models], reuse, jobs)
    if step == "tools":
        return
    contests = _contests(models, suite, settings, step, anew=step == "timing" or reuse == "none")
    _print(
        contests, suite, _heading(suite_name, settings, contests), markdown or _markdown(suite_name, settings)
    )
    if plot:
        _plot(contests, plot)


def _with_only(tools: tuple[str, ...], suite: Suite) -> Suite:
    contenders = {contender.name: contender for contender in suite.contenders}
    if not contenders.keys() >= set(tools):
        raise click.BadParameter(f"this suite has {', '.join(contenders)}", param_hint="--tool")
    chosen = tuple(contender for name, contender in contenders.items() if not tools or name in tools)
    # A suite's own tables may need all its contenders.
    tables = suite.tables if chosen == suite.contenders else Suite.tables
    return dataclasses.replace(suite, contenders=chosen, tables=tables)


def _built(models: list[Model], suite: Suite) -> list[Model]:
    if failed := build(models):
        click.echo(f"Left out, as they could not be built: {', '.join(failed)}", err=True)
    built = [model for model in models if model.name not in failed]
    for size in sorted(suite.sizes):
        build_resized(built, size)
    return built


def _run_tools(tools: list[Tool], tasks: list[Task], reuse: results.Reuse, jobs: int) -> None:
    wanted = [(tool, task) for task in tasks for tool in tools if not results.stored(tool, task, reuse)]

    def run(number: int) -> None:
        tool, task = wanted[number]
        failure = results.make(tool, task).failure
        click.echo(
            f"[{number + 1}/{len(wanted)}] {tool.name} on {task.model.name}: {failure or 'done'}", err=True
        )

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(run, range(len(wanted))))


def _contests(
    models: list[Model], suite: Suite, settings: Settings, step: str, *, anew: bool
) -> list[Contest]:
    contests = []
    for model in models:
        try:
            found = contest(model, suite, settings, may_measure=step != "tables", anew=anew)
        except Unmeasurable as failure:
            click.echo(f"{model.name} is left out, as it could not be measured: {failure}", err=True)
            continue
        click.echo(f"{model.name}: {'measured' if found else 'left out, as nothing is stored'}", err=True)
        contests += [found] if found else []
    if not contests:
        raise click.ClickException("nothing was measured")
    return contests


def _heading(suite_name: str, settings: Settings, contests: list[Contest]) -> str:
    """What the figures hold for."""
    with Runtime() as runtime:
        here = Environment.here(runtime, settings.threads)
    rows = [row for each in contests for row in each.rows if row.result]
    stale = sum(row.result.tool_version != row.contender.version() for row in rows)
    facts = [
        f"Suite {suite_name}",
        f"ONNX Runtime {here.onnxruntime}",
        f"{here.cpu}, {settings.timed_threads} of {here.cores} threads",
        f"tuned for {settings.threads}" if settings.threads != settings.timed_threads else "",
        f"onnxopt with {shlex.join(settings.flags)}" if settings.flags else "",
        f"{stale} of {len(rows)} results are from earlier versions of their tools" if stale else "",
    ]
    return "; ".join(filter(None, facts)) + "."


def _markdown(suite_name: str, settings: Settings) -> Path:
    threads = "" if settings.timed_threads == 1 else f"-{settings.threads}-{settings.timed_threads}"
    return results.BENCH / f"{suite_name}{threads}.md"


def _print(contests: list[Contest], suite: Suite, heading: str, markdown: Path) -> None:
    tables = [table(contests) for table in suite.tables]
    console = Console()
    if not console.is_terminal:
        console.width = 140  # a pipe is taken for 80 columns, which would fold the cells
    console.print(heading, *(table.for_terminal() for table in tables), markup=False, highlight=False)
    with whole(markdown) as draft:
        draft.write_text("\n\n".join([heading, *(table.as_markdown() for table in tables)]) + "\n", "utf-8")
    click.echo(f"As Markdown: {markdown}")


def _plot(contests: list[Contest], path: Path) -> None:
    def of(contest: Contest) -> dict[str, float | None]:
        return {row.name: (ratio := contest.speedup(row)) and ratio.median for row in contest.rows[1:]}

    groups = by_group(contests).items()
    speedups = {group: {each.model.name: of(each) for each in members} for group, members in groups}
    command = module_command("zoo", "scripts.bench.plot", path.resolve())
    subprocess.run(command, cwd=ROOT, input=json.dumps(speedups), text=True, check=True)


if __name__ == "__main__":
    main()
