"""python -m scripts.bench.accuracy unseen|generations|perplexity

How accurate the models are that the int8 and int4 suites have left behind, on inputs that calibrated nothing.
"""

from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
from onnxruntime import InferenceSession

from onnxopt.precision import PRECISIONS
from scripts.bench.contenders import Task, Tool
from scripts.bench.errors import TINY, relative_l2
from scripts.bench.layout import Table
from scripts.bench.narrow_suites import INT8, NARROW_SUITES, further_inputs
from scripts.bench.results import path_of, stored
from scripts.bench.sessions import open_session
from scripts.feeds import Feed, load_feed, load_feeds
from scripts.manifest import Model, models, select

GENERATIONS, PROMPT_TOKENS, NEW_TOKENS = 4, 32, 48
WINDOWS, WINDOW_TOKENS = 40, 257
CACHE_PREFIX = "past_key_values"
# What fp32 arithmetic stays under, even with weights that are stored in fp16.
FP32_ERROR = 0.002


@click.group()
def main() -> None:
    """The accuracy of stored int8 and int4 results."""


@main.command()
def unseen() -> None:
    """The share of unseen inputs inside the default budget, for each model that has an int8 result."""
    budget, lines, everything = PRECISIONS["int8"].error_budget, [], []

    def line(name: str, errors: list[float]) -> list[str]:
        inside = f"{sum(error <= budget for error in errors)} of {len(errors)}"
        return [name, inside, f"{np.median(errors):.3f}", f"{max(errors):.3f}"]

    for model in models().values():
        result = stored(INT8, Task(model))
        if result is None or result.failure:
            continue
        # A model that stayed in fp32 would be inside any budget, and flatter the share.
        if max(errors := _errors(model, path_of(INT8, Task(model)))) > FP32_ERROR:
            lines.append(line(model.name, errors))
            everything += errors
    if not everything:
        raise click.ClickException("Run `python -m scripts.bench --suite int8` first.")
    _print(
        ["model", f"inside {budget}", "median error", "worst"], [lines, [line("all", everything)]], labels=1
    )


def _errors(model: Model, path: Path) -> list[float]:
    """Each input's largest relative L2 error. A quiet output counts as being of its median size."""
    original, narrow = open_session(model.path, 1), open_session(path, 1)
    gaps, sizes = [], []
    for feed in load_feeds(further_inputs(model, "untouched")):
        pairs = list(zip(original.run(None, feed), narrow.run(None, feed), strict=True))
        gaps.append([np.linalg.norm(a - b) if a.shape == b.shape else np.inf for a, b in pairs])
        sizes.append([np.linalg.norm(a) for a, _ in pairs])
    return (np.array(gaps) / np.maximum(sizes, np.median(sizes, 0) + TINY)).max(1).tolist()


@main.command()
def generations() -> None:
    """The decoders' logits over whole generations: the original's tokens, each model with its own cache."""
    lines = []
    for model in select(["decoder"]):
        original = open_session(model.path, 1)
        starts = _starts(model)
        wanted = [_generate(original, start, None) for start in starts]
        expected = np.concatenate(wanted)
        for suite, tool, path in _results(model, "int8-decoders", "int4"):
            session = open_session(path, 1)
            found = [
                _generate(session, start, own.argmax(-1)) for start, own in zip(starts, wanted, strict=True)
            ]
            actual = np.concatenate(found)
            p, q = _log_softmax(expected), _log_softmax(actual)
            same = f"{(expected.argmax(-1) == actual.argmax(-1)).sum()} of {len(actual)}"
            divergence = (np.exp(p) * (p - q)).sum(-1).mean()
            lines.append(
                [
                    model.name,
                    f"{tool.name} ({suite})",
                    f"{relative_l2(expected, actual):.3f}",
                    f"{divergence:.4f}",
                    same,
                ]
            )
    _print(["model", "tool", "relative L2", "KL", "same next token"], [lines])


def _starts(model: Model) -> list[Feed]:
    """The first call of each generation."""
    if "use_cache_branch" in load_feed(model.sample):
        start = {"input_ids": np.zeros((1, 1), np.int64), "use_cache_branch": np.array([False])}
        return [_emptied(feed) | start for feed in load_feeds(model.heldout)[:GENERATIONS]]
    return [_prefill(model, ids[:PROMPT_TOKENS]) for ids in _passages(model, GENERATIONS)]


def _generate(session: InferenceSession, start: Feed, tokens: np.ndarray | None) -> np.ndarray:
    """The logits of each step, with `tokens` fed back, or else the model's own best."""
    feed, rows = dict(start), []
    names = [output.name for output in session.get_outputs()]
    for step in range(NEW_TOKENS):
        outputs = dict(zip(names, session.run(None, feed), strict=True))
        rows.append(outputs.pop("logits")[0, -1])
        # The first step alone returns the keys and values of a translation's source.
        cache = {name: data for name, data in outputs.items() if not step or "encoder" not in name}
        feed |= {name.replace("present", CACHE_PREFIX): data for name, data in cache.items()}
        feed["input_ids"] = np.array([[rows[-1].argmax() if tokens is None else tokens[step]]])
        if "use_cache_branch" in feed:
            feed["use_cache_branch"] = np.array([True])
        else:
            feed["position_ids"] = feed["position_ids"][:, -1:] + 1
            feed["attention_mask"] = np.pad(feed["attention_mask"], ((0, 0), (0, 1)), constant_values=1)
    return np.stack(rows)


@main.command()
def perplexity() -> None:
    """smollm2's perplexity on 10,240 tokens, in windows of 256."""
    model = models()["smollm2"]
    passages = _passages(model, WINDOWS)

    def of(path: Path) -> str:
        session, losses = open_session(path, 1), []
        for ids in passages:
            (logits,) = session.run(["logits"], _prefill(model, ids[:-1]))
            losses.append(-_log_softmax(logits[0])[np.arange(len(ids) - 1), ids[1:]].mean())
        return f"{np.exp(np.mean(losses)):.2f}"

    lines = [[tool.name, of(path)] for _, tool, path in _results(model, "int4")]
    if not lines:
        raise click.ClickException("Run `python -m scripts.bench --suite int4` first.")
    _print(["tool", "perplexity"], [[["original", of(model.path)], *lines]], labels=1)


def _passages(model: Model, count: int) -> list[np.ndarray]:
    ids = load_feed(further_inputs(model, "text") / "tokens.npz")["ids"]
    starts = np.linspace(0, len(ids) - WINDOW_TOKENS, count).astype(int)
    return [ids[start : start + WINDOW_TOKENS] for start in starts]


def _prefill(model: Model, ids: np.ndarray) -> Feed:
    text = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(len(ids))}
    return _emptied(load_feed(model.sample)) | {name: row[None] for name, row in text.items()}


def _emptied(feed: Feed) -> Feed:
    return {name: data[:, :, :0] if name.startswith(CACHE_PREFIX) else data for name, data in feed.items()}


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _results(model: Model, *suites: str) -> Iterator[tuple[str, Tool, Path]]:
    for suite in suites:
        for tool in NARROW_SUITES[suite].tools:
            if (result := stored(tool, Task(model))) is not None and not result.failure:
                yield suite, tool, path_of(tool, Task(model))


def _print(header: list[str], sections: list[list[list[str]]], labels: int = 2) -> None:
    click.echo(Table(header, sections, [], labels).as_markdown())


if __name__ == "__main__":
    main()
