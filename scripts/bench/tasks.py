"""python -m scripts.bench.tasks [MODEL ...]

What the errors of the int8 suite mean for a task. It reads the results that the suite left behind.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
from rich.console import Console

from scripts.bench.contenders import Task
from scripts.bench.layout import Table
from scripts.bench.narrow_suites import INT8, NARROW_SUITES
from scripts.bench.results import path_of, stored
from scripts.bench.sessions import open_session
from scripts.feeds import Feed, load_feeds
from scripts.manifest import Model, select
from scripts.options import models_argument

SUITES = "int8", "int8-mobile"
NEIGHBOURS = 5
# A passage is embedded in pieces of this many tokens, so that a few passages give many embeddings.
PIECE = 16

# The first output for each held-out sample.
Results = list[np.ndarray]


def top_class(expected: Results, actual: Results, _feeds: list[Feed]) -> tuple[int, int]:
    wanted, found = (
        np.concatenate([result.argmax(-1).ravel() for result in side]) for side in (expected, actual)
    )
    return int((wanted == found).sum()), wanted.size


def recognized_text(expected: Results, actual: Results, _feeds: list[Feed]) -> tuple[int, int]:
    """Lines that read the same, letter for letter."""
    wanted, found = ([_decoded(line) for result in side for line in result] for side in (expected, actual))
    return sum(a == b for a, b in zip(wanted, found, strict=True)), len(wanted)


def _decoded(line: np.ndarray) -> list[int]:
    """Greedy CTC: repeats are merged, and class 0 is the blank."""
    classes = line.argmax(-1)
    return classes[(np.diff(classes, prepend=0) != 0) & (classes != 0)].tolist()


def embedding_neighbours(expected: Results, actual: Results, feeds: list[Feed]) -> tuple[int, int]:
    """Of each embedding's nearest by cosine, those that are still among them."""
    wanted, found = (_nearest(_pieces(side, feeds)) for side in (expected, actual))
    return sum(len(np.intersect1d(a, b)) for a, b in zip(wanted, found, strict=True)), wanted.size


def _pieces(results: Results, feeds: list[Feed]) -> np.ndarray:
    tokens = np.concatenate(
        [result[feed["attention_mask"] == 1] for result, feed in zip(results, feeds, strict=True)]
    )
    return tokens[: len(tokens) // PIECE * PIECE].reshape(-1, PIECE, tokens.shape[-1]).mean(1)


def _nearest(embeddings: np.ndarray) -> np.ndarray:
    unit = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    return np.argsort(-unit @ unit.T, axis=1)[:, 1 : NEIGHBOURS + 1]


TASKS: dict[str, Callable[[Results, Results, list[Feed]], tuple[int, int]]] = {
    "ocr4rec": recognized_text,
    "minilm": embedding_neighbours,
    **dict.fromkeys(("resnet50", "vit", "distilbert", "distilgpt2", "magika"), top_class),
}


def _run(path: Path, feeds: list[Feed]) -> Results:
    session = open_session(path, threads=1)
    return [session.run(None, feed)[0] for feed in feeds]


def _rows(model: Model) -> list[list[str]]:
    tools = dict.fromkeys(tool for name in SUITES for tool in NARROW_SUITES[name].tools)
    results = {tool: stored(tool, Task(model)) for tool in tools if tool.runtime == "onnxruntime"}
    made = {tool: result for tool, result in results.items() if result is not None}
    if not made:
        raise click.ClickException(f"Run `python -m scripts.bench --suite int8 {model.name}` first.")
    task, feeds = TASKS[model.name], load_feeds(model.heldout)
    expected, rows = _run(model.path, feeds), []
    for tool, result in made.items():
        agreement = "failed"
        if not result.failure:  # a peer that failed may have left the model that it started from
            path = path_of(tool, Task(model))
            with contextlib.suppress(Exception):  # ONNX Runtime's exceptions share no narrower base
                agreement = "{} of {}".format(*task(expected, _run(path, feeds), feeds))
        rows.append([model.name, tool.name, task.__name__.replace("_", " "), agreement])
    return rows


@click.command()
@models_argument
def main(models: list[Model]) -> None:
    """Agreement with the original on the held-out samples."""
    chosen = models or [model for model in select(list(TASKS)) if stored(INT8, Task(model))]
    if unknown := [model.name for model in chosen if model.name not in TASKS]:
        raise click.BadParameter(f"{', '.join(unknown)} has no task. Choose from: {', '.join(TASKS)}")
    table = Table(["model", "tool", "task", "agrees with the original"], list(map(_rows, chosen)), [])
    Console().print(table.for_terminal())


if __name__ == "__main__":
    main()
