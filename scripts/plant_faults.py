"""python -m scripts.plant_faults [MODEL ...]: how many subtle faults in real models the check catches."""

from __future__ import annotations

import copy
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import click
import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxopt.api.arguments import open_job, silently
from onnxopt.check.compare import Tolerance
from onnxopt.graph.io.load import load
from onnxopt.graph.io.source import Source
from onnxopt.graph.protos import all_nodes, graphs
from onnxopt.options import Options
from onnxopt.rules import catalog
from scripts.corpus.build import build
from scripts.manifest import Model, select
from scripts.options import models_argument

# Each yields the places where it applies, as functions that plant it there.
Fault = Callable[[onnx.ModelProto], Iterator[Callable[[], None]]]


def _floats(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    stored = {tensor.name: tensor for graph in graphs(model.graph) for tensor in graph.initializer}
    stored |= {node.output[0]: node.attribute[0].t for node in all_nodes(model) if node.op_type == "Constant"}
    return {name: tensor for name, tensor in stored.items() if tensor.data_type == tensor.FLOAT}


def _scaling(tensor: onnx.TensorProto, factor: float, *, whole: bool) -> Callable[[], None]:
    def plant() -> None:
        array = numpy_helper.to_array(tensor).copy()
        array.flat[slice(None) if whole else np.abs(array).argmax()] *= factor
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))

    return plant


def _weights(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    stored = _floats(model)
    layers = (
        node for node in all_nodes(model) if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")
    )
    return [stored[node.input[1]] for node in layers if node.input[1] in stored]


def weight_tensor_off_by_5_percent(model: onnx.ModelProto) -> Iterator[Callable[[], None]]:
    return (_scaling(tensor, 1.05, whole=True) for tensor in _weights(model))


def one_number_off_by_5_percent(model: onnx.ModelProto) -> Iterator[Callable[[], None]]:
    return (_scaling(tensor, 1.05, whole=False) for tensor in _weights(model))


def wrong_epsilon(model: onnx.ModelProto) -> Iterator[Callable[[], None]]:
    """Keras has 1e-3 where PyTorch has 1e-5."""
    for attribute in (a for node in all_nodes(model) for a in node.attribute if a.name == "epsilon"):
        yield lambda attribute=attribute: setattr(attribute, "f", 1e-5 if attribute.f > 1e-4 else 1e-3)
    stored = _floats(model)
    for name in (name for node in all_nodes(model) if node.op_type == "Add" for name in node.input):
        if (
            name in stored
            and not stored[name].dims
            and 0 < (tiny := float(numpy_helper.to_array(stored[name]))) < 1e-4
        ):
            yield _scaling(stored[name], 1e-3 / tiny, whole=True)


def pad_on_the_wrong_side(model: onnx.ModelProto) -> Iterator[Callable[[], None]]:
    def plant(pads: onnx.AttributeProto) -> None:
        pads.ints[len(pads.ints) // 2 - 1] += 1
        pads.ints[-1] -= 1

    for pads in (
        a for node in all_nodes(model) for a in node.attribute if a.name == "pads" and a.ints[-1] > 0
    ):
        yield lambda pads=pads: plant(pads)


def _rerouted(model: onnx.ModelProto, name: str, nodes: list[onnx.NodeProto]) -> None:
    """Everything that read the input reads what these nodes make of it."""
    for node in all_nodes(model):
        node.input[:] = ["planted" if each == name else each for each in node.input]
    for node in reversed(nodes):
        model.graph.node.insert(0, node)


def mask_ignored(model: onnx.ModelProto) -> Iterator[Callable[[], None]]:
    for name in (info.name for info in model.graph.input if "mask" in info.name):
        ones = helper.make_node(
            "ConstantOfShape", ["planted size"], ["planted"], value=numpy_helper.from_array(np.int64([1]))
        )
        nodes = [helper.make_node("Shape", [name], ["planted size"]), ones]
        yield lambda name=name, nodes=nodes: _rerouted(model, name, nodes)


def batch_frozen(model: onnx.ModelProto) -> Iterator[Callable[[], None]]:
    first = model.graph.input[0]
    if (shape := first.type.tensor_type.shape.dim) and shape[0].dim_value <= 0:
        target = numpy_helper.from_array(np.int64([1, *[0] * (len(shape) - 2), -1]))
        nodes = [helper.make_node("Constant", [], ["planted size"], value=target)]
        nodes.append(helper.make_node("Reshape", [first.name, "planted size"], ["planted"]))
        yield lambda: _rerouted(model, first.name, nodes)


FAULTS: tuple[Fault, ...] = (
    weight_tensor_off_by_5_percent,
    one_number_off_by_5_percent,
    wrong_epsilon,
    pad_on_the_wrong_side,
    mask_ignored,
    batch_frozen,
)


@click.command()
@models_argument
@click.option("--places", default=3, show_default=True, help="Places to try for each fault in each model.")
def main(models: list[Model], places: int) -> None:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for model in models or select(["core"]):
        build([model])
        with open_job(model.path, Options(), (), silently, catalog()) as job:
            original = onnx.load(model.path)
            for fault in FAULTS:
                count = len(list(fault(original)))
                for place in random.Random(0).sample(range(count), min(count, places)):
                    list(fault(faulty := copy.deepcopy(original)))[place]()
                    source = Source(job.scratch / "faulty.onnx")
                    onnx.save(faulty, source.given)
                    verdict = job.reference.check(source, load(source), Tolerance())
                    outcome = (
                        "missed"
                        if (verdict.problem or verdict.doubt) is None
                        else "sent to the check by region"
                    )
                    counts[fault.__name__]["rejected" if verdict.failed else outcome] += 1
                    if outcome == "missed":
                        click.echo(
                            f"{model.name}: {fault.__name__} at {place} missed; error {verdict.error:.1e}"
                        )
    for name, outcomes in counts.items():
        listed = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
        click.echo(f"{name.replace('_', ' ')}: {listed}")


if __name__ == "__main__":
    main()
