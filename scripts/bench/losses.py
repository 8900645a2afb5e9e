"""python -m scripts.bench.losses [MODEL ...]

Where the optimized models lose time against the CPU's peak, ranked: the work list for new rules.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import click

from onnxopt.runtime.kernels import HEAVY
from onnxopt.runtime.limit import Peak, cost_of, least_milliseconds, limit, measure_peak
from onnxopt.runtime.process import Runnable, Runtime
from onnxopt.runtime.profile import NodeTime, leaves
from onnxopt.runtime.timer import Timer
from scripts.bench.contenders import Onnxopt, Task
from scripts.bench.results import path_of
from scripts.feeds import load_feed
from scripts.manifest import Model, select
from scripts.options import models_argument

RUNS = 5
EXAMPLES = 4


@dataclass
class Loss:
    """What one kind of kernel loses, as shares of each model's time."""

    by_model: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    # The model's costliest node of this kind, by the time that it loses.
    worst: dict[str, tuple[float, NodeTime]] = field(default_factory=dict)

    def add(self, model: str, node: NodeTime, share: float) -> None:
        self.by_model[model] += share
        if share > self.worst.get(model, (-1.0,))[0]:
            self.worst[model] = share, node


def kind_of(node: NodeTime, peak: Peak) -> str:
    """The op, with what sets its kernel apart."""
    if node.op not in HEAVY:
        return node.op
    if node.multiply_adds is None:
        return f"{node.op}, not counted (all its time)"
    words = ["Conv", _conv_kind(node)] if "Conv" in node.op else [node.op.removeprefix("Fused")]
    return ", ".join([" ".join(words), cost_of(node, peak)])


def _conv_kind(node: NodeTime) -> str:
    (_, channels, *_), (_, depth, *kernel) = node.input_shapes[:2]
    groups = "depthwise" if depth == 1 < channels else "grouped" if depth < channels else "dense"
    size = "pointwise" if math.prod(kernel) == 1 else "first layer" if channels <= 4 else "spatial"
    return f"{len(kernel)}-D {groups} {size}" + ("" if node.name.endswith("_nchwc") else " unblocked")


def _lost_milliseconds(node: NodeTime, peak: Peak) -> float:
    is_uncounted = node.op in HEAVY and node.multiply_adds is None
    return node.milliseconds - (0 if is_uncounted else least_milliseconds(node, peak))


def _example(model: str, loss: Loss) -> str:
    _, node = loss.worst[model]
    inputs = " ".join(",".join(map(str, shape)) or "scalar" for shape in node.input_shapes[:2])
    output = ",".join(map(str, node.output_shapes[0])) if node.output_shapes else ""
    rate = f" at {2 * node.multiply_adds / node.milliseconds / 1e6:.0f} GFLOP/s" if node.multiply_adds else ""
    return f"{model} {loss.by_model[model]:.0%} ({inputs} -> {output}{rate})"


def _profile(timer: Timer, model: Model, path: Path) -> list[NodeTime]:
    return leaves(timer.profile((Runnable(path), load_feed(model.sample)), RUNS))


@click.command(context_settings={"show_default": True})
@models_argument
@click.option("--originals", is_flag=True, help="Profile the models as they were exported.")
@click.option("--flags", default="", help="Profile the results that were made with these --flags.")
@click.option("--top", default=25, help="Kinds of kernel to list.")
def main(models: list[Model], originals: bool, flags: str, top: int) -> None:
    """Rank the losses of the default suite's stored results, by default over the zoo's working half."""
    models = models or select(["working"])
    if unseen := [model.name for model in models if model.group == "unseen"]:
        raise click.BadParameter(f"the unseen half is never profiled: {', '.join(unseen)}")
    paths = {
        model.name: model.path if originals else path_of(Onnxopt(flags), Task(model)) for model in models
    }
    if missing := [name for name, path in paths.items() if not path.exists()]:
        raise click.ClickException(f"Run `python -m scripts.bench --step tools {' '.join(missing)}` first.")

    losses: dict[str, Loss] = defaultdict(Loss)
    with Runtime() as runtime:
        timer = Timer(runtime, threads=1)
        peak = measure_peak(timer)
        click.echo(f"Peak: {peak.fp32:.0f} GFLOP/s in fp32, {peak.int8:.0f} in int8.\n")
        click.echo(f"{'model':16}{'ms':>7}  arithmetic  slow kernels  data movement")
        for model in models:
            nodes = _profile(timer, model, paths[model.name])
            total, found = sum(node.milliseconds for node in nodes), limit(nodes, peak)
            shares = f"{found.arithmetic:12.0%}{found.slow_kernels:14.0%}{found.data_movement:15.0%}"
            click.echo(f"{model.name:16}{total:7.1f}{shares}")
            for node in nodes:
                losses[kind_of(node, peak)].add(model.name, node, _lost_milliseconds(node, peak) / total)

    click.echo("\nTime above that of the products at the peak, as a mean share of a model's time:")
    for kind, loss in sorted(losses.items(), key=lambda item: -sum(item[1].by_model.values()))[:top]:
        click.echo(f"{sum(loss.by_model.values()) / len(models):6.1%}  {kind}")
        for name in sorted(loss.by_model, key=loss.by_model.get, reverse=True)[:EXAMPLES]:
            click.echo(f"{'':10}{_example(name, loss)}")


if __name__ == "__main__":
    main()
