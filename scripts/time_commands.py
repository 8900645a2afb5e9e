"""python -m scripts.time_commands [SUBJECT ...]: how long each command takes, on small and large inputs."""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnxopt
from scripts.files import ROOT

_SAMPLES = 6


def layers(count: int, width: int) -> onnx.ModelProto:
    """Residual blocks of ten nodes, of which three can go."""
    rng, nodes, x = np.random.default_rng(0), [], "x"
    weights = {"one": np.float32(1), "small": np.float32(count**-0.5), "rows": np.int64([-1, width])}
    steps = "MatMul w, Add b, Mul one, Relu, Reshape rows, MatMul v, Tanh, Identity, Mul small, Add x"
    for block in range(count // 10):
        own = {"x": x, **{name: f"{name}{block}" for name in "wvb"}}
        for name, shape in {"w": (width, width), "v": (width, width), "b": (width,)}.items():
            weights[own[name]] = (rng.random(shape, np.float32) - 0.5) * np.float32(3 / width**0.5)
        for index, (op_type, *others) in enumerate(step.split() for step in steps.split(", ")):
            inputs = [x, *(own.get(name, name) for name in others)]
            nodes.append(helper.make_node(op_type, inputs, [x := f"{block}.{index}"]))
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", width])] for name in ("x", x)]
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "layers", *ends, tensors)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


# Each model, and the shape of its one input.
SUBJECTS: dict[str, tuple[Callable[[], onnx.ModelProto], tuple[int, ...]]] = {
    "tiny": (partial(onnx.load, ROOT / "models" / "demo.onnx"), (1, 3, 96, 96)),
    "500MB": (partial(layers, 150, 2048), (16, 2048)),
    "10000": (partial(layers, 10_000, 16), (16, 16)),
    "100000": (partial(layers, 100_000, 16), (16, 16)),
}
COMMANDS = (
    "--help",
    "optimize in.onnx out.onnx --no-verify --target portable",
    "optimize in.onnx out.onnx",
    "verify in.onnx out.onnx",
    "bench in.onnx out.onnx",
    "diff in.onnx out.onnx",
    "inspect in.onnx",
    "optimize in.onnx half.onnx --precision fp16",
    "optimize in.onnx half.onnx --precision fp16-weights",
    "optimize in.onnx int8.onnx --precision int8 --sample samples",
)


def _timed(label: str, work: Callable[[], object]) -> object:
    started = time.perf_counter()
    result = work()
    click.echo(f"{time.perf_counter() - started:8.2f} s  {label}")
    return result


@click.command()
@click.argument("subjects", nargs=-1, type=click.Choice(SUBJECTS))
@click.option("--only", default="", help="Time only the lines that hold this text.")
def main(subjects: tuple[str, ...], only: str) -> None:
    program = shutil.which("onnxopt", path=Path(sys.executable).parent)
    for subject in subjects or SUBJECTS:
        click.echo(subject)
        with tempfile.TemporaryDirectory() as name:
            folder, (make, shape) = Path(name), SUBJECTS[subject]
            onnx.save(make(), folder / "in.onnx")
            (folder / "samples").mkdir()
            for seed in range(_SAMPLES):
                np.save(folder / "samples" / str(seed), np.random.default_rng(seed).random(shape, np.float32))
            for command in (command for command in COMMANDS if only in command):
                words = [program, *command.split()]
                _timed(
                    command, partial(subprocess.run, words, cwd=folder, stdout=subprocess.DEVNULL, check=True)
                )
            if only in (label := "onnxopt.optimize(proto, profile=True)"):
                _, report = _timed(
                    label, partial(onnxopt.optimize, onnx.load(folder / "in.onnx"), profile=True)
                )
                for view in (report.to_json, report.to_markdown, report.to_html):
                    _timed(f"report.{view.__name__}()", view)


if __name__ == "__main__":
    main()
