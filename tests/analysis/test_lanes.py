"""Each claim of the table is tried on the runtime: reordering the lanes of the inputs reorders the result's."""

import numpy as np
import pytest

from onnxopt.analysis.lanes import lanes
from onnxopt.graph.io.load import load
from onnxopt.graph.io.source import Source
from tests.kit import assert_same, feed_for, model, run

X = "float[3,4,5] x"
CONSTANTS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "axis": 1,
    "pads": [0, 1, 0, 0, 0, 2],
    "repeats": [1, 2, 1],
    "scales": [1.0, 1.0, 2.0],
    "split_last": [3, 2, 2, 5],
    "swapped": [4, 3, 5],
    "target": [2, 3, 4, 5],
}


@pytest.mark.parametrize(
    ("inputs", "call", "axes"),
    [
        (f"{X}, float[4,1] b", "Add(x, b)", [0, 1, 2]),
        (f"{X}, float[5,2] w", "MatMul(x, w)", [0, 1, 2]),
        (f"{X}, float[2,1,5,2] w", "MatMul(x, w)", [0, 1, 2, 3]),
        (f"{X}, float[5] w", "MatMul(x, w)", [0, 1]),
        (f"{X}, float[4] w", "MatMul(w, x)", [0, 1]),
        ("float[4,3] x, float[5,4] w, float[5] b", "Gemm<transA=1, transB=1>(x, w, b)", [0, 1]),
        ("float[3,4] x, float[4,5] w, float[3,5] b", "Gemm(x, w, b)", [0, 1]),
        ("uint8[3,4] x, uint8[4,5] w, uint8 z, uint8[5] v", "MatMulInteger(x, w, z, v)", [0]),
        (f"{X}, float[3,5] w", 'Einsum<equation="bsd,bd->sb">(x, w)', [0, 1]),
        (f"{X}, float[5] g", "LayerNormalization(x, g)", [0, 1]),
        (f"{X}, float[4,5] g", "LayerNormalization<axis=1>(x, g)", [0]),
        (f"{X}, float[4] g, float[4] b", "InstanceNormalization(x, g, b)", [0, 1]),
        (f"{X}, float[2,4,3] w", "Conv(x, w)", [0]),
        (X, "Softmax<axis=1>(x)", [0, 2]),
        (X, "CumSum(x, axis)", [0, 2]),
        (X, "ArgMax<axis=1, keepdims=0>(x)", [0, 1]),
        (X, "ReduceSum(x, one)", [0, 2]),
        (X, "Slice(x, zero, two)", [1, 2]),
        (X, "Slice(x, zero, two, two)", [0, 1]),
        (X, "Pad(x, pads)", [0]),
        (X, "Tile(x, repeats)", [0, 2]),
        (X, "Trilu(x)", [0]),
        (X, 'Resize(x, "", scales)', [0, 1]),
        (X, "Unsqueeze(x, one)", [0, 2, 3]),
        ("float[3,1,5] x", "Squeeze(x, one)", [0, 1]),
        (X, "Reshape(x, split_last)", [0, 3]),
        (X, "Reshape(x, swapped)", [2]),
        (X, "Flatten(x)", [0]),
        (X, "Expand(x, target)", [0, 1, 2, 3]),
        ("float[3,20,5] x, int64[2,4] i", "Gather<axis=1>(x, i)", [0, 1, 2, 3]),
        ("float[3,20,5] x, int64[3,2,4] i", "GatherElements<axis=1>(x, i)", [0, 1]),
        ("int8[3,4,5] x, float[4] s", "DequantizeLinear(x, s)", [0, 1, 2]),
        (
            f"{X}, float[1,6,5] w, float[1,6,2] r, float[1,4,2] h",
            'GRU<hidden_size=2>(x, w, r, "", "", h)',
            [2],
        ),
    ],
)
def test_lanes(inputs, call, axes):
    proto = model(f"({inputs}) => (y) {{ y = {call} }}", **CONSTANTS)
    node, feed = load(Source(proto)).graph[0], feed_for(proto, {})
    (result,) = run(proto, feed)
    found = {axis: sources for axis in range(result.ndim) if (sources := lanes(node, axis))}
    assert list(found) == axes
    for axis, sources in found.items():
        along = {value.name: at for value, at in zip(node.inputs, sources, strict=True) if at is not None}
        rolled = {name: np.roll(feed[name], 1, at) for name, at in along.items()}
        assert_same([np.roll(result, 1, axis)], run(proto, feed | rolled))
