import pytest

from onnxopt.graph.io.load import load
from onnxopt.graph.io.source import Source
from onnxopt.rewrite import ANY_OP, const, op, rule
from onnxopt.rewrite.index import Index
from onnxopt.rewrite.pattern import matches
from tests.kit import model

GRAPH = """(float[2] x, float[2] z, float default) => (float[2] y) {
    n = Neg(x)  sum = Add(c, n)  difference = Sub(c, n)  square = Mul(x, x)  product = Mul(x, z)  gate = Mul(n, x)
    low, high = Split(x)  upper = Abs(high)  clip = Clip(x, "", c)  scaled = Div(x, default)  y = my.Neg(x) }"""


def found(pattern, name):
    loaded = load(Source(model(GRAPH, c=1.0, default=2.0, domains={"my": 1})))
    node = loaded.value(name).producer()
    results = matches(pattern, node)
    assert not results or Index([rule(pattern)(found)]).at(node)
    return results


@pytest.mark.parametrize(
    ("pattern", "name", "captures"),
    [
        (op("Add", op("Neg", "a", name="neg"), const("k")), "sum", [{"neg": "n", "a": "x", "k": "c"}]),
        (op("Add", op("Neg", "a")), "sum", [{"a": "x"}]),
        (op("Sub", op("Neg", "a"), const("k")), "difference", []),
        (op({"Add", "Sub"}, const("k"), None), "difference", [{"k": "c"}]),
        (op("Mul", "a", "b"), "product", [{"a": "x", "b": "z"}, {"a": "z", "b": "x"}]),
        (op("Mul", "a", "b"), "square", [{"a": "x", "b": "x"}]),
        (op("Mul", "a", "a"), "product", []),
        (op("Mul", "a", op(ANY_OP, "a")), "gate", [{"a": "x"}]),
        (op("Abs", op("Split")), "upper", []),
        (op("Clip", "a", "low"), "clip", []),
        (op("Clip", "a", None, const("high")), "clip", [{"a": "x", "high": "c"}]),
        (op("Neg", "a", "b"), "n", []),
        (op("Div", "a", const("k")), "scaled", []),
        (op("Neg"), "y", []),
        (op("my.Neg"), "y", [{}]),
    ],
)
def test_captures(pattern, name, captures):
    assert [
        {key: item.name for key, item in match.captures.items()} for match in found(pattern, name)
    ] == captures


@pytest.mark.parametrize(("shared", "inner"), [(False, ["n"]), (True, [])])
def test_a_shared_node_need_not_vanish(shared, inner):
    (match,) = found(op("Add", op("Neg", shared=shared)), "sum")
    assert [node.name for node in match.inner] == inner
