"""Models on disk, for the tests of loading and saving."""

import numpy as np
import onnx
import onnxruntime as ort

from onnxopt.graph.io.load import load
from onnxopt.graph.io.save import save
from onnxopt.graph.io.source import Source
from tests.kit import model, weights

X = weights(2, 160)


def heavy(seed=0):
    """`w` is large enough to stay in its file, `v` only to go to a data file, and `b` for neither."""
    return model(
        "(float[2,160] x) => (float[2,4] y) { i = Identity(x)  h = MatMul(i, w)  r = Relu(h)  m = MatMul(r, v)  y = Add(m, b) }",
        w=weights(160, 200, seed=seed),
        v=weights(200, 4, seed=seed),
        b=weights(4, seed=seed),
    )


def store(proto, path, data=None, **settings):
    """Save a copy of the model, with its weights in the file `data` if that is given."""
    path.parent.mkdir(parents=True, exist_ok=True)
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    onnx.save_model(copy, path, "protobuf", save_as_external_data=bool(data), location=data, **settings)
    return path


def copy_model(source, output, external_data=None):
    """Load and save, with no rewrite."""
    given = Source(source)
    loaded = load(given)
    loaded.external_data = loaded.external_data if external_data is None else external_data
    return save(loaded, output, given)


def result(given):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    source = given.SerializeToString() if isinstance(given, onnx.ModelProto) else str(given)
    return ort.InferenceSession(source, options).run(None, {"x": X})[0]


def is_like(path, proto):
    return np.allclose(result(path), result(proto), rtol=1e-4, atol=1e-4)


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def into_cache(proto, root):
    """Lay the model and its data out as the Hugging Face cache does."""
    store(proto, root / "blobs" / "model.onnx", "model.onnx_data")
    (snapshot := root / "snapshots" / "main" / "onnx").mkdir(parents=True)
    for name, blob in {"model.onnx": "a1", "model.onnx_data": "b2"}.items():
        (root / "blobs" / name).rename(root / "blobs" / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    return snapshot / "model.onnx"
