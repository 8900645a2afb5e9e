import numpy as np
import onnx
import onnxruntime as ort
import pytest

from onnxopt.analysis.nesting import for_each, if_else, obstacle_to_nesting, recomputed
from onnxopt.graph.nodes import owner, subgraphs
from onnxopt.graph.protos import graphs
from onnxopt.rewrite import WHOLE_GRAPH, Stage, rule
from onnxopt.rules import catalog
from tests.kit import assert_same, check, feed_for, model, optimize, run, weights

NETWORK = "(float[N,16,8,8] x) => (float[N,16,6,6] y) { c = Conv(x, w, b)  y = Tanh(c) }"
WEIGHTS = {"w": weights(16, 16, 3, 3), "b": weights(16)}


def nesting(wrap):
    @rule(WHOLE_GRAPH, stage=Stage.FUSE)
    def nest(g, graph):
        nodes, (x,), (y,) = list(graph), graph.inputs, graph.outputs
        if owner(graph) is not None or any(map(subgraphs, nodes)):
            return None
        return obstacle_to_nesting(nodes, [y]) or g.replace_values({y: wrap(g, nodes, x, y)})

    return [*catalog(), nest]


def in_both_branches(g, nodes, x, y):
    def branch():
        return recomputed(g, nodes, [y])

    return if_else(g, g.op("Less", g.op("Size", x), 2000), branch, branch)[0]


def row_by_row(g, nodes, x, y):
    def row(index):
        (result,) = recomputed(g, nodes, [y], {x: g.op("Unsqueeze", g.op("Gather", x, index), axes=[0])})
        return [g.op("Squeeze", result, axes=[0])]

    return if_else(
        g,
        g.op("Greater", g.op("Size", x), 0),
        lambda: for_each(g, g.op("Gather", g.op("Shape", x), 0), "row", row),
        lambda: recomputed(g, nodes, [y]),
    )[0]


def blocked_convs(proto, folder):
    options = ort.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, str(folder / "loaded.onnx")
    ort.InferenceSession(proto.SerializeToString(), options)
    nodes = (node for graph in graphs(onnx.load(folder / "loaded.onnx").graph) for node in graph.node)
    return sum(node.op_type == "Conv" and node.domain.endswith("nchwc") for node in nodes)


@pytest.mark.parametrize("wrap", [in_both_branches, row_by_row])
def test_weights_are_stored_once_and_keep_the_blocked_layout(wrap, tmp_path):
    before = model(NETWORK, **WEIGHTS)
    after, _ = optimize(before, rules=nesting(wrap))
    onnx.checker.check_model(after, full_check=True)
    assert after.graph.node[-1].op_type == "If"
    stored = [tensor for graph in graphs(after.graph) for tensor in graph.initializer]
    assert sum(np.prod(tensor.dims) > 1000 for tensor in stored) == 1
    again, _ = optimize(after)
    for result in (after, again):
        assert blocked_convs(result, tmp_path) == 2 * blocked_convs(before, tmp_path)
        for batch in (1, 3):
            feed = feed_for(before, {"N": batch})
            assert_same(run(before, feed), run(result, feed))


def test_a_kept_value_stays_outside():
    after, _ = optimize(model(NETWORK, **WEIGHTS), rules=nesting(in_both_branches), keep=["c"])
    assert [node.op_type for node in after.graph.node] == ["Conv", "Tanh"]


def test_local_weights():
    text = """(float[N,16,8,8] x, bool c) => (float[N,16,6,6] y) {
        y = If(c) <then_branch = a () => (float[N,16,6,6] p) { p = Conv(x, w, b) },
                   else_branch = b () => (float[N,16,6,6] q) { n = Abs(x)  q = Conv(n, w) }> }"""
    after = check(text, options={"target": "ort-cpu"}, **WEIGHTS)
    assert [node.op_type for node in after.attribute("If", "then_branch").node] == [
        "Reshape",
        "Reshape",
        "Conv",
    ]
    assert "local_weights" not in check(text, **WEIGHTS).rules


def test_a_weight_that_is_computed_at_load_becomes_local_too():
    text = """(float[N,16,8,8] x, bool c) => (float[N,16,6,6] y) { wide = Tile(narrow, copies)
        y = If(c) <then_branch = a () => (float[N,16,6,6] p) { p = Conv(x, wide) },
                   else_branch = b () => (float[N,16,6,6] q) { n = Abs(x)  q = Conv(n, wide) }> }"""
    parts = {"narrow": WEIGHTS["w"][:1], "copies": [16, 1, 1, 1]}
    after = check(text, options={"target": "ort-cpu", "only": ["local_weights"]}, **parts)
    assert after.rules == ["local_weights"] * 2


def test_the_weight_of_a_product_becomes_local_only_two_graphs_down():
    text = """(float[N,8] x, bool c, bool d) => (float[N,8] y) {
        y = If(c) <then_branch = a () => (float[N,8] p) { p = MatMul(x, w) },
                   else_branch = b () => (float[N,8] q) {
            q = If(d) <then_branch = e () => (float[N,8] r) { n = Abs(x)  r = MatMul(n, w) },
                       else_branch = f () => (float[N,8] s) { s = Neg(x) }> }> }"""
    after = check(text, options={"target": "ort-cpu"}, w=np.eye(8, dtype=np.float32)[::-1] + 1)
    assert [each.id for each in after.journal.rewrites if each.rule == "local_weights"] == ["local_weights@r"]
