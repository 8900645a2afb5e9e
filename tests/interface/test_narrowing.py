import onnx
import pytest

import onnxopt
from onnxopt.errors import BadInput
from tests.kit import assert_same, feed_for, model, rewrite, run, weights

TEXT = """(float[N,M,4] x, float[N] scale) => (float[N,K] y, float[N] z) {
    s = Shape(x)  m = Gather(s, one)  f = Cast<to=1>(m)  d = Div(x, f)  h = Sin(d)  y = Flatten(h)  z = Exp(scale) }"""


def declared(infos):
    return {i.name: [d.dim_param or d.dim_value for d in i.type.tensor_type.shape.dim] for i in infos}


def test_a_fixed_input_folds_its_shape_and_fixes_the_outputs():
    before = model(TEXT, one=1)
    after = rewrite(before, fix_shapes={"x": [2, 3, 4]})
    assert declared(after.proto.graph.input) == {"x": [2, 3, 4], "scale": ["N"]}
    assert declared(after.proto.graph.output) == {"y": [2, 12], "z": ["N"]}
    assert "Shape" not in after.ops
    feed = feed_for(before, {"N": 2, "M": 3})
    assert_same(run(before, feed), run(after.proto, feed))


def test_outputs_cut_the_graph():
    before = model(TEXT, one=1)
    after = rewrite(before, outputs=["d", "m"]).proto
    onnx.checker.check_model(after, full_check=True)
    assert list(declared(after.graph.output).items()) == [("d", [0, "M", 4]), ("m", [])]
    assert list(after.graph.input) == list(before.graph.input)
    assert not {"Sin", "Exp"} & {node.op_type for node in after.graph.node}
    feed = feed_for(before, {"N": 2, "M": 3})
    assert_same([feed["x"] / 3], run(after, feed)[:1])


def test_the_result_is_checked_against_the_original():
    options = {"outputs": ["h", "z"], "fix_shapes": {"x": [2, 3, 4], "scale": [2]}, "opset": 13}
    report = onnxopt.optimize(model(TEXT, one=1), target="portable", threads=1, **options).report
    assert report.check.method == "end to end"
    assert not report.rollbacks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fix_shapes": {"xx": [1]}}, "Did you mean 'x'"),
        ({"fix_shapes": {"x": [2, 3]}}, "the model takes"),
        ({"fix_shapes": {"x": [2, 3, 5]}}, "the model takes"),
        ({"fix_shapes": {"x": [-1, 3, 4]}}, "negative size"),
        ({"fix_shapes": {"scale": [3]}}, "The default of 'scale'"),
        ({"outputs": ["nothing"]}, "no value named 'nothing'"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(BadInput, match=message):
        rewrite(model(TEXT, one=1, scale=weights(2)), **options)


@pytest.mark.parametrize(("name", "message"), [("p", "inside a subgraph"), ("u", "type of 'u' is not known")])
def test_values_that_cannot_be_outputs(name, message):
    text = """(float[2] x, bool c) => (float[2] y) { u = acme.Op(x)
        y = If(c) <then_branch = a () => (float[2] p) { p = Sin(u) }, else_branch = b () => (float[2] q) { q = Cos(x) }> }"""
    with pytest.raises(BadInput, match=message):
        rewrite(model(text, domains={"acme": 1}), outputs=[name])
