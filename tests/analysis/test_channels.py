import pytest

from onnxopt.analysis.channels import NEW, channel_cluster, reindexed
from onnxopt.rewrite import Stage, op, rule
from tests import kit
from tests.kit import batchnorm, check, weights


@rule(op("Conv", name="conv"), stage=Stage.RESTRUCTURE)
def six_to_eight(g, conv):
    cluster = channel_cluster(conv.outputs[0], 1)
    return reindexed(g, cluster, [*range(6), NEW, NEW]) if cluster.count == 6 else None


@pytest.fixture(autouse=True)
def only_that_rule(monkeypatch):
    monkeypatch.setattr(kit, "catalog", lambda: [six_to_eight])


def test_new_channels_pass_unnoticed():
    text = """(float[N,3,4,4] x) => (float[N,5] y) {
        a = Conv(x, w)  n = BatchNormalization(a, gamma, beta, mean, var)  d = Conv<group=6>(n, dw)
        p = GlobalAveragePool(d)  s = Conv(p, down)  e = Conv(s, up)  h = Abs(e)  l = Log(h)  m = Mul(d, l)
        c = Concat<axis=1>(m, d)  f = Flatten(c)  y = MatMul(f, v) }"""
    parts = {"dw": weights(6, 1, 3, 3), "down": weights(2, 6, 1, 1), "up": weights(6, 2, 1, 1)}
    result = check(text, w=weights(6, 3, 1, 1), v=weights(48, 5), **parts, **batchnorm(6))
    assert result.rules == ["six_to_eight"]
    assert [64, 5] in [list(tensor.dims) for tensor in result.proto.graph.initializer]


def test_channels_of_an_output_stay():
    text = "(float[N,3,4,4] x) => (float[N,6,4,4] y) { a = Conv(x, w)  y = Relu(a) }"
    assert not check(text, w=weights(6, 3, 1, 1), declines="y is an output").rules
