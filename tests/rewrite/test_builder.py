import pytest

from onnxopt.rewrite import op, rule
from tests import kit


@rule(op("Abs", "x"))
def as_sqrt(g, x):
    return g.replace(g.op("Sqrt", g.op("Mul", x, x)))


@rule(op("Elu", "x", name="node"))
def with_foreign_attribute(g, node, x):
    return g.replace(g.op("Relu", x, like=node))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("(int64[2] x) => (int64[2] y) { y = Abs(x) }", "Sqrt does not take int64 at this opset"),
        ("(float[2] x) => (float[2] y) { y = Elu<alpha=0.0>(x) }", "Relu has no alpha at this opset"),
    ],
)
def test_node_that_its_schema_forbids_is_declined(monkeypatch, text, reason):
    monkeypatch.setattr(kit, "catalog", lambda: (as_sqrt, with_foreign_attribute))
    result = kit.rewrite(kit.model(text))
    assert (result.rules, result.reasons) == ([], reason)
