"""python -m scripts.programs [PROGRAM ...] [OPTIONS]"""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import numpy as np

from scripts.corpus.build import build
from scripts.environments import module_command
from scripts.files import CACHE
from scripts.manifest import models

ENVIRONMENTS = {"ocr": "programs", "embedding": "programs", "generation": "optimum"}
_RECORDED, _UNSEEN = 0, 1
# For vectors of length 1.
_SAME_NUMBER = 1e-5


@click.command(context_settings={"show_default": True})
@click.argument("names", metavar="[PROGRAM ...]", nargs=-1, type=click.Choice(ENVIRONMENTS))
@click.option("--threads", type=click.IntRange(min=1), default=1, help="The programs' threads.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, help="Runs before and after, in turns.")
@click.option("--flags", default="", help="More flags for onnxopt optimize, in one string.")
def main(names: tuple[str, ...], threads: int, rounds: int, flags: str) -> None:
    """Record each program, optimize its models, and run it again on sentences that were not recorded."""
    rows, all_same = ["| program | answers | before | after | speed-up |", "|---|---|--:|--:|--:|"], True
    for name in names or ENVIRONMENTS:
        folders = _optimized(name, threads, shlex.split(flags))
        runs = [[_work(name, folder, threads, _UNSEEN) for folder in folders] for _ in range(rounds)]
        before, after = (min(run["seconds"] for run in side) for side in zip(*runs, strict=True))
        same = all(_are_same(one["answers"], other["answers"]) for one, other in runs)
        all_same &= same
        answers = "the same" if same else "DIFFERENT"
        rows.append(f"| {name} | {answers} | {before:.2f} s | {after:.2f} s | {before / after:.2f}x |")
    click.echo("\n".join(rows))
    if not all_same:
        raise click.ClickException("a program gave other answers")


def _optimized(name: str, threads: int, flags: list[str]) -> tuple[Path, Path]:
    """The folders of the program's own models and of the optimized ones."""
    original, samples, faster = (CACHE / "programs" / name / part for part in ("models", "samples", "faster"))
    if name == "generation":
        build([models()["t5dec"]])
    if not original.exists():
        subprocess.run(_command(name, "fetch", original), check=True)
    for folder in (samples, faster):
        shutil.rmtree(folder, ignore_errors=True)
    onnxopt = [sys.executable, "-m", "onnxopt"]
    _work(name, original, threads, _RECORDED, prefix=(*onnxopt, "record", str(samples), "--"))
    subprocess.run([*onnxopt, "optimize", original, faster, "--sample", samples, *flags], check=True)
    return original, faster


def _command(name: str, *arguments: object) -> list[str]:
    return module_command(ENVIRONMENTS[name], "scripts.programs.run", name, *map(str, arguments))


def _work(name: str, folder: Path, threads: int, half: int, prefix: tuple[str, ...] = ()) -> dict:
    answers = folder.with_name("answers.json")
    subprocess.run([*prefix, *_command(name, "work", folder, threads, half, answers)], check=True)
    return json.loads(answers.read_text())


def _are_same(one: list, other: list) -> bool:
    if isinstance(one[0], list) and isinstance(one[0][0], float):
        return bool(np.allclose(one, other, rtol=0, atol=_SAME_NUMBER))
    return one == other


if __name__ == "__main__":
    main()
