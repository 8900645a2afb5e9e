"""What the runtime refuses is bad input only where the model is at fault."""

import pytest

import onnxopt
from onnxopt import BadInput
from onnxopt.graph.io.load import load
from onnxopt.graph.io.source import Source
from onnxopt.runtime.support import require_supported, require_valid
from tests.kit import RUNTIME, batchnorm, model, weights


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


@pytest.mark.parametrize("target", ["ort-cpu", "portable"])
def test_a_plugin_in_the_default_domain_passes_through(target):
    text = """(float[N,3,6,6] x) => (float[N,2,6,6] y) {
        c = Conv(x, w)  n = BatchNormalization(c, gamma, beta, mean, var)  p = Blend_TRT<keep=7>(n)
        d = Conv(p, v)  y = BatchNormalization(d, gamma, beta, mean, var) }"""
    before = model(text, w=weights(2, 3, 1, 1), v=weights(2, 2, 1, 1), **batchnorm(2))
    after, report = onnxopt.optimize(before, target=target, tune=0)
    assert [node.op_type for node in after.graph.node] == ["Conv", "Blend_TRT", "Conv"]
    assert after.graph.node[1].attribute == before.graph.node[2].attribute
    assert report.check.method == "by region" and not report.rollbacks
