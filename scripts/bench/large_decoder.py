"""python -m scripts.bench.large_decoder [--width 2048] [--layers 16] [--vocabulary 128000] [FLAGS ...]

The time and the memory that it takes to quantize a large decoder with seeded weights. Linux only.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

import click
import numpy as np
import onnx

from scripts.files import CACHE

HEAD_WIDTH, PAST_TOKENS, SAMPLES = 64, 32, 8
GB = 1e9

# One step of a Llama-like layer. `@` stands for the layer's number.
LAYER = """
    n@ = RMSNormalization(x@, gain)
    q@ = MatMul(n@, wq@)  k@ = MatMul(n@, wk@)  v@ = MatMul(n@, wv@)
    keys@ = Concat<axis=1>(past_keys, k@)  values@ = Concat<axis=1>(past_values, v@)
    a@ = Attention<q_num_heads={heads}, kv_num_heads={shared}>(q@, keys@, values@)
    o@ = MatMul(a@, wo@)  h@ = Add(x@, o@)  m@ = RMSNormalization(h@, gain)
    g@ = MatMul(m@, wg@)  u@ = MatMul(m@, wu@)  s@ = Sigmoid(g@)  t@ = Mul(g@, s@)  p@ = Mul(t@, u@)
    d@ = MatMul(p@, wd@)  x{next} = Add(h@, d@)
"""


def write_decoder(path: Path, width: int, layers: int, vocabulary: int) -> int:
    """Write the model, with its head tied to its table, and return the number of its parameters."""
    heads, shared = width // HEAD_WIDTH, width // HEAD_WIDTH // 4
    narrow = shared * HEAD_WIDTH
    body = "".join(
        LAYER.format(heads=heads, shared=shared, next=at + 1).replace("@", str(at)) for at in range(layers)
    )
    proto = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 23]>
        decoder (int64[1,T] ids, float[1,P,{narrow}] past_keys, float[1,P,{narrow}] past_values)
            => (float[1,T,{vocabulary}] logits) {{
            x0 = Gather(table, ids) {body}
            last = RMSNormalization(x{layers}, gain)  head = Transpose(table)  logits = MatMul(last, head)
        }}""")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(width, np.float32), "gain"))
    each = {"wq": (width, width), "wk": (width, narrow), "wv": (width, narrow), "wo": (width, width)}
    each |= {"wg": (width, 4 * width), "wu": (width, 4 * width), "wd": (4 * width, width)}
    shapes = {f"{name}{at}": shape for at in range(layers) for name, shape in each.items()}
    shapes["table"] = (vocabulary, width)
    rng = np.random.default_rng(0)
    with path.with_suffix(".data").open("wb") as data:
        for name, shape in shapes.items():
            spread = np.float32(3 if name == "table" else shape[0] ** -0.5)
            weights = (rng.random(shape, np.float32) - np.float32(0.5)) * spread
            proto.graph.initializer.append(_stored(name, weights, data))
    onnx.save(proto, path)
    return sum(rows * columns for rows, columns in shapes.values())


def _stored(name: str, weights: np.ndarray, data: BinaryIO) -> onnx.TensorProto:
    tensor = onnx.TensorProto(name=name, dims=weights.shape, data_type=onnx.TensorProto.FLOAT)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    place = {"location": Path(data.name).name, "offset": data.tell(), "length": weights.nbytes}
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    data.write(weights.data)
    return tensor


def write_samples(folder: Path, width: int, vocabulary: int) -> None:
    rng = np.random.default_rng(1)
    for index in range(SAMPLES):
        keys, values = rng.standard_normal((2, 1, PAST_TOKENS, width // 4), np.float32)
        ids = rng.integers(0, vocabulary, (1, 1))
        np.savez(folder / f"{index}.npz", ids=ids, past_keys=keys, past_values=values)


def _allocated_bytes(pid: int) -> int:
    """The resident memory of a process and its descendants, without mapped files, which can be dropped."""
    with contextlib.suppress(OSError, IndexError):  # it has exited meanwhile
        own = int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0])
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return 1024 * own + sum(_allocated_bytes(int(child)) for child in children)
    return 0


@click.command(context_settings={"ignore_unknown_options": True, "show_default": True})
@click.option("--width", default=2048, help="A multiple of 256.")
@click.option("--layers", default=16)
@click.option("--vocabulary", default=128_000)
@click.argument("flags", nargs=-1)
def main(width: int, layers: int, vocabulary: int, flags: tuple[str, ...]) -> None:
    """Run `onnxopt optimize --precision int8 FLAGS` on a decoder, by default of 1.2 billion parameters."""
    CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        source, result, samples = (Path(scratch, name) for name in ("model.onnx", "int8.onnx", "samples"))
        parameters = write_decoder(source, width, layers, vocabulary)
        samples.mkdir()
        write_samples(samples, width, vocabulary)
        words = [source, result, "--precision", "int8", "--threads", 1, "--sample", samples, *flags]
        start, peak = time.perf_counter(), 0
        with subprocess.Popen([sys.executable, "-m", "onnxopt", "optimize", *map(str, words)]) as process:
            while process.poll() is None:
                peak = max(peak, _allocated_bytes(process.pid))
                time.sleep(0.05)
        if process.returncode:
            raise click.ClickException(f"onnxopt exited with {process.returncode}")
        size, seconds = 4 * parameters, time.perf_counter() - start
        click.echo(
            f"{parameters / 1e9:.2f} billion parameters, {size / GB:.2f} GB: {seconds:.0f} s, "
            f"and {peak / GB:.2f} GB of memory at the peak, {peak / size:.2f} times its size."
        )


if __name__ == "__main__":
    main()
