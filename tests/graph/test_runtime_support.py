"""What the runtime refuses is bad input only where the model is at fault."""

import pytest

from onnxopt import BadInput
from onnxopt.graph.io.load import load
from onnxopt.graph.io.source import Source
from onnxopt.runtime.support import require_supported, require_valid
from tests.kit import RUNTIME, model, weights


def judge(requirement, nodes, **parts):
    source = Source(
        model(f"(float[2] x, int64[2] n) => (float[2] y) {{ {nodes} }}", w=weights(2000), **parts)
    )
    requirement(RUNTIME, source, load(source))


@pytest.mark.parametrize("nodes", ["y = Add(x, n)", "y = Sine(x)", "y = Sin<speed = 2>(x)", "y = Add(x, w)"])
def test_an_invalid_model(nodes):
    with pytest.raises(BadInput, match="not a valid ONNX model"):
        judge(require_valid, nodes)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gather(w, n)",
        "y = my.Op(x, w)",
        "b = Cast<to = 16>(x)  s = Sinh(b)  y = Cast<to = 1>(s)",
        # The runtime has no such mode, but ONNX has nothing against it.
        'y = Pad<mode = "mirror">(x, n)',
    ],
)
def test_a_valid_model_that_may_not_run(nodes):
    judge(require_valid, nodes, domains={"my": 1}, opset=22, ir=10)


def test_an_opset_newer_than_the_runtime():
    judge(require_supported, "y = Sin(x)", opset=23, ir=11)
    with pytest.raises(BadInput, match=r"ai\.onnx\.ml opset 99, which is newer than the installed"):
        judge(require_supported, "y = Sin(x)", domains={"ai.onnx.ml": 99})
