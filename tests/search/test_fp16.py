"""ONNX Runtime hides half's rounding on x86, so results are judged with onnx.reference."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import onnxopt
from onnxopt.check.compare import relative_l2
from onnxopt.errors import BadInput, CheckFailed
from onnxopt.graph.protos import graphs
from onnxopt.search.fp16 import emulation
from onnxopt.search.fp16.evaluator import Evaluator
from onnxopt.search.plan import Fp16Assignment
from tests.kit import RUNTIME, feed_for, model, rewrite, run, weights

HALF, FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
MLP = "(float[N,40] x) => (float[N,40] y) { a = MatMul(x, w)  b = Relu(a)  y = MatMul(b, v) }"
MLP_WEIGHTS = {"w": weights(40, 40), "v": weights(40, 40, seed=1)}
# No other rule changes the graph that a test shows.
ALONE = {"only": ["dead_weights"]}


def convert(before, feeds=(), *, error=0.01, **options):
    """The result is valid, has no Cast pair, and is within `error` in true half precision on `feeds`."""
    after = rewrite(before, **{"precision": "fp16", **ALONE, **options})
    onnx.checker.check_model(after.proto, full_check=True)
    assert list(after.proto.graph.input) == list(before.graph.input)
    assert list(after.proto.graph.output) == list(before.graph.output)
    casts = [node for graph in graphs(after.proto.graph) for node in graph.node if node.op_type == "Cast"]
    assert not {node.output[0] for node in casts} & {node.input[0] for node in casts}
    for feed in feeds or [feed_for(before, {"N": 3})]:
        with np.errstate(all="ignore"):
            true = ReferenceEvaluator(after.proto).run(None, feed)
        for want, *results in zip(run(before, feed), true, run(after.proto, feed), strict=True):
            assert max(relative_l2(want, got) for got in results) <= error
    return after


def kept(after, what="nodes"):
    found = after.journal.findings.values()
    return {name: f.data["reason"] for f in found if "reason" in f.data for name in f.data.get(what, ())}


def stored(proto):
    return {tensor.name: tensor.data_type for tensor in proto.graph.initializer}


def headline(after):
    return after.journal.findings["fp16", "model"].text


def test_casts_stand_only_at_the_boundary():
    after = convert(model(MLP, **MLP_WEIGHTS))
    assert after.ops == ["Cast", "MatMul", "Relu", "MatMul", "Cast"]
    assert [node.name for node in after.proto.graph.node][1:4] == ["a", "b", "y"]
    assert set(stored(after.proto).values()) == {HALF}
    assert not kept(after)
    assert "3 of 3 nodes" in headline(after)


def test_a_second_run_changes_nothing():
    text = "(float[N,40] x) => (float[N,40] y) { a = MatMul(x, w)  s = Mul(a, a)  m = ReduceSum(s)  y = Div(a, m) }"
    for precision in ("fp16", "fp16-weights"):
        once = rewrite(model(text, w=weights(40, 40)), precision=precision, target="portable")
        assert once.rules
        assert not rewrite(once.proto, precision=precision, target="portable").rules


def test_output_that_is_read_inside_makes_no_round_trip():
    after = convert(model("(float[N,4] x) => (float[N,4] a, float[N,4] y) { a = Tanh(x)  y = Neg(a) }"))
    assert after.node("Neg").input == after.node("Tanh").output


def test_kept_value_survives_in_fp32():
    after = convert(model(MLP, **MLP_WEIGHTS), keep=["b"])
    assert [info.type.tensor_type.elem_type for info in after.proto.graph.value_info if info.name == "b"] == [
        FLOAT
    ]


def test_pad_value_and_clip_bounds_are_converted():
    text = """(float[N,4] x) => (float[N,6] y) { p = Pad(x, pads, fill)  y = Clip(p, low, high) }"""
    after = convert(model(text, pads=[0, 1, 0, 1], fill=0.5, low=-1.0, high=np.finfo(np.float32).max))
    assert sorted(stored(after.proto).values()) == [TensorProto.INT64, HALF, HALF, HALF]
    assert not kept(after)


def test_resize_scales_stay_fp32_though_they_are_data_too():
    text = (
        """(float[N,2,2,2] x) => (float[N,2,4,4] y) { big = Resize(x, "", scales)  y = Mul(big, scales) }"""
    )
    after = convert(model(text, scales=[1.0, 1.0, 2.0, 2.0]))
    types = stored(after.proto)
    assert (types[after.node("Resize").input[2]], types[after.node("Mul").input[1]]) == (FLOAT, HALF)
    assert not kept(after)


def test_overridable_weight_keeps_its_type():
    before = model(
        "(float[N,40] x, float[40,40] w) => (float[N,40] y) { y = MatMul(x, w) }", w=weights(40, 40)
    )
    assert stored(convert(before).proto) == {"w": FLOAT}


def test_branches_are_converted_with_what_they_capture():
    text = """(float[N,40] x, bool c) => (float[N,40] y) {
        a = Tanh(x)
        r = If(c) <then_branch = t () => (float[N,40] p) { p = MatMul(a, w) },
                   else_branch = e () => (float[N,40] q) <float k = {3.0}> { q = Mul(a, k) }>
        y = Neg(r)
    }"""
    before = model(text, w=weights(40, 40))
    after = convert(before, [feed_for(before, {"c": c}) for c in (True, False)])
    assert [n.op_type for g in graphs(after.proto.graph) for n in g.node].count("Cast") == 2


LOOP = """(float[N,4] x) => (float[N,4] y) {
    r = Loop(trips, yes, x) <body = b (int64 i, bool go, float[N,4] s) => (bool on, float[N,4] t) {
        on = Identity(go)  up = Mul(s, k)  t = Div(up, k)
    }>
    y = Tanh(r)
}"""


def test_loop_carries_half():
    after = convert(model(LOOP, trips=3, yes=True, k=3.0))
    assert after.attribute("Loop", "body").input[2].type.tensor_type.elem_type == HALF
    assert not kept(after)


def test_ranges_are_measured_inside_a_loop():
    after = convert(model(LOOP, trips=3, yes=True, k=60000.0))
    assert kept(after).keys() == {"up", "t"}
    assert "up reaches" in kept(after)["up"]


def test_ranges_are_measured_inside_a_branch_at_an_old_opset():
    text = """(float[N,4] x, bool c) => (float[N,4] y) {
        y = If(c) <then_branch = t () => (float[N,4] p) { up = Mul(x, k)  p = Div(up, k) },
                   else_branch = e () => (float[N,4] q) { q = Neg(x) }>
    }"""
    assert kept(convert(model(text, k=60000.0, opset=7))).keys() == {"up", "p"}


def test_scan_is_converted():
    text = """(float[4] s, float[N,4] x) => (float[4] last, float[N,4] y) {
        last, y = Scan(s, x) <num_scan_inputs = 1, scan_output_axes = [0],
            body = b (float[4] a, float[4] row) => (float[4] c, float[4] d) { c = Add(a, row)  d = Tanh(c) }>
    }"""
    after = convert(model(text))
    assert not kept(after)
    assert "true half precision" in headline(after)


@pytest.mark.parametrize("square", ["Mul(x, x)", "Pow(x, two)"])
def test_squares_of_a_norm_stay_fp32_whatever_was_measured(square):
    text = f"""(float[N,16] x) => (float[N,16] y) {{
        s = {square}  m = ReduceMean<axes=[-1]>(s)  r = Sqrt(m)  u = Div(x, r)  y = Mul(u, two)
    }}"""
    after = convert(model(text, two=2.0), [{"x": weights(3, 16, scale=400)}])
    assert kept(after) == dict.fromkeys("smru", "the squares in a norm can overflow")


def test_square_outside_a_norm_is_converted():
    assert not kept(convert(model("(float[N,4] x) => (float[N,4] y) { s = Mul(x, x)  y = Tanh(s) }")))


def test_norm_op_is_converted_only_if_it_promises_fp32_inside():
    text = """(float[N,4,4] x) => (float[N,4,4] y) { a = LayerNormalization(x, g)  y = InstanceNormalization(a, g, g) }"""
    assert kept(convert(model(text, g=weights(4)))).keys() == {"y"}


def test_mask_constant_stays_fp32_up_to_the_softmax():
    text = """(float[N,6] x, bool[6] hidden) => (float[N,6] y) {
        s = Tanh(x)  f = Cast<to=1>(hidden)  p = Mul(f, lowest)  m = Add(s, p)  e = Softmax(m)  y = Neg(e)
    }"""
    before = model(text, lowest=np.finfo(np.float32).min)
    after = convert(
        before, [feed_for(before, {"hidden": hidden}) for hidden in ([0, 0, 0, 1, 1, 1], [1] * 6)]
    )
    assert kept(after) == dict.fromkeys("pme", "the constant 3.4e+38 overflows")


def test_tiny_epsilon_stays_fp32_up_to_the_division():
    text = "(float[N,4] x) => (float[N,4] y) { a = Abs(x)  d = Add(a, eps)  q = Div(x, d)  y = Neg(q) }"
    after = convert(model(text, eps=1e-12), [{"x": np.float32([[0, 1, -2, 0]])}])
    assert kept(after) == dict.fromkeys("dq", "the constant 1e-12 underflows")


def test_tiny_bias_is_no_hazard():
    assert not kept(convert(model("(float[N,4] x) => (float[N,4] y) { a = Add(x, b)  y = Tanh(a) }", b=1e-9)))


def test_filters_before_the_log_of_a_spectrum_stay_fp32():
    text = """(float[N,40] x) => (float[N,40] y) {
        a = Tanh(x)  f = MatMul(a, w)  p = Mul(f, f)  mel = MatMul(p, bands)  l = Log(mel)  y = Neg(l)
    }"""
    before = model(text, w=weights(40, 40), bands=np.abs(weights(40, 40)))
    assert kept(convert(before)) == dict.fromkeys(
        ["a", "f", "p", "mel"], "the Log of a spectrum magnifies rounding"
    )


def test_float_from_a_shape_stays_fp32():
    text = """(float[N] x) => (float[1] y) {
        a = Abs(x)  n = Shape(a)  f = Cast<to=1>(n)  total = ReduceSum(a)  mean = Div(total, f)  y = Neg(mean)
    }"""
    after = convert(model(text), [{"x": np.ones(70_000, np.float32)}])
    assert kept(after).keys() == {"total", "mean"}
    assert after.node("Shape").input == after.node("Abs").output


def test_positions_stay_fp32_up_to_their_sine():
    text = "(int64[N,1] at) => (float[N,2] y) { f = Cast<to=1>(at)  a = MatMul(f, rates)  s = Sin(a)  y = Neg(s) }"
    after = convert(model(text, rates=[[1.0, 0.1]]), [{"at": np.int64([[4097], [70_001]])}])
    assert kept(after).keys() == {"a", "s"}


def test_float_that_feeds_an_index_stays_fp32():
    text = """(float[N] x) => (float[N] y) {
        u = Sigmoid(x)  at = Mul(u, last)  i = Cast<to=7>(at)  g = Gather(table, i)  y = Neg(g)
    }"""
    after = convert(model(text, last=4999.0, table=weights(5000)))
    assert kept(after) == dict.fromkeys(["u", "at"], "a float feeds an index")


def test_float_that_decides_a_size_stays_fp32_all_the_way_back():
    text = """(float[1,40] x) => (float[M] y) {
        a = MatMul(x, w)  b = MatMul(a, w)  c = ReduceL1<keepdims=0>(b)  n = Cast<to=7>(c)
        dims = Unsqueeze(n, zero)  fill = ConstantOfShape<value=float[1] {0.5}>(dims)  y = Tanh(fill)
    }"""
    after = convert(model(text, w=weights(40, 40), zero=[0]))
    assert kept(after) == dict.fromkeys("abc", "a float decides a size")
    assert stored(after.proto)["w"] == FLOAT


@pytest.mark.parametrize(("scale", "reason"), [(3000, "half ends at 65504"), (1e-4, "underflows")])
def test_samples_show_what_leaves_the_range(scale, reason):
    text = "(float[N,4] x, float[N,4] z) => (float[N,4] y) { p = Mul(x, z)  q = Div(p, z)  y = Neg(q) }"
    sample = {"x": weights(2, 4, scale=scale), "z": np.full((2, 4), scale, np.float32)}
    assert not kept(convert(model(text)))
    after = convert(model(text), [sample], samples=[sample])
    assert kept(after).keys() >= {"p", "q"}
    assert "y" not in kept(after)
    assert scale < 1 or reason in kept(after)["p"]


CANCELLING = """(float[N,40] x) => (float[N,40] y) {
    a = MatMul(x, w)  b = Tanh(a)  up = Add(b, big)  down = Sub(up, big)  c = Relu(down)  y = MatMul(c, v)
}"""


def test_search_keeps_just_the_nodes_that_break_the_budget():
    before = model(CANCELLING, big=1000.0, **MLP_WEIGHTS)
    assert kept(convert(before)) == dict.fromkeys(["up", "down"], "it would break --max-error 0.01")
    assert not kept(convert(before, error=0.9, max_error=0.9))


def test_search_keeps_a_sensitive_weight():
    text = "(float[N,40] x) => (float[N,40] y) { a = MatMul(x, v)  d = Sub(w, big)  y = MatMul(a, d) }"
    before = model(text, w=weights(40, 40) + 1000, v=weights(40, 40), big=1000.0)
    for precision in ("fp16", "fp16-weights"):
        after = convert(before, precision=precision)
        assert kept(after, "weights").keys() == {"w"}
        assert stored(after.proto)["v_fp16"] == HALF


def test_weights_only_computes_in_fp32():
    after = convert(model(MLP, **MLP_WEIGHTS), precision="fp16-weights", error=1e-3)
    assert sorted(after.ops) == ["Cast", "Cast", "MatMul", "MatMul", "Relu"]
    assert stored(after.proto) == {"w_fp16": HALF, "v_fp16": HALF}
    assert after.attribute("Cast", "to") == FLOAT


def test_weight_beyond_the_range_is_not_stored_in_half():
    before = model(MLP, w=weights(40, 40, scale=1e5), v=weights(40, 40))
    assert stored(convert(before, precision="fp16-weights").proto) == {"w": FLOAT, "v_fp16": HALF}


@pytest.mark.parametrize(("wanted", "nodes"), [("Relu", {"b"}), ("a", {"a"}), ("MatMul", {"a", "y"})])
def test_keep_fp32_takes_an_op_or_a_node(wanted, nodes):
    after = convert(model(MLP, **MLP_WEIGHTS), keep_fp32=[wanted])
    assert kept(after).keys() == nodes
    assert ("w" in stored(after.proto)) == ("a" in nodes)


def test_keep_fp32_follows_a_node_into_its_fusion():
    text = "(float[N,2,6,6] x) => (float[N,3,6,6] y) { p = Pad(x, pads)  c = Conv(p, w)  y = Tanh(c) }"
    before = model(text, pads=[0, 0, 1, 1] * 2, w=weights(3, 2, 3, 3))
    assert kept(convert(before, keep_fp32=["p"], only=["fusion"])).keys() == {"p+c"}


def test_keep_fp32_rejects_an_unknown_name():
    with pytest.raises(BadInput, match="Did you mean 'Relu'"):
        convert(model(MLP, **MLP_WEIGHTS), keep_fp32=["relu"])


def test_require_fp16_names_what_has_to_stay():
    convert(model(MLP, **MLP_WEIGHTS), require_fp16=True)
    with pytest.raises(CheckFailed, match=r"up, down \(it would break --max-error"):
        convert(model(CANCELLING, big=1000.0, **MLP_WEIGHTS), require_fp16=True)


def test_sequences_random_ops_and_quantizers_stay():
    text = """(float[N,4] x) => (float[N,4] y) {
        a = Tanh(x)  s = SequenceConstruct(a)  b = SequenceAt(s, zero)  r = RandomUniformLike<low=1.0, high=1.0>(b)
        q = QuantizeLinear(r, step)  d = DequantizeLinear(q, step)  y = Mul(b, d)
    }"""
    assert kept(convert(model(text, zero=0, step=0.1, opset=19, ir=9))).keys() == set("sbrqd")


def test_model_that_cannot_run_gets_the_structural_guards_and_says_so():
    text = """(float[N,4] x) => (float[N,4] y) { a = Tanh(x)  b = Mul(a, big)  y = custom.Thing(b) }"""
    after = rewrite(model(text, domains={"custom": 1}, big=1e9), precision="fp16", **ALONE)
    assert after.ops == ["Cast", "Tanh", "Cast", "Mul", "Thing"]
    assert "were not measured" in headline(after)


def test_emulation_rounds_and_overflows_as_true_half_does():
    text = "(float16[N] x) => (float16[N] y) { s = Mul(x, x)  t = Sqrt(s)  y = Sub(t, x) }"
    proto, feed = model(text), {"x": np.float16([1.001, 300, 1e-4, 0.0012])}
    with np.errstate(over="ignore"):
        (true,) = ReferenceEvaluator(proto).run(None, feed)
    emulation.fence(proto, {"s", "t", "y"})
    np.testing.assert_array_equal(run(proto, feed)[0], true)
    assert np.isinf(true[1])
    assert emulation.fences_hold(RUNTIME)


def test_check_catches_an_overflow_that_the_runtime_hides(monkeypatch):
    text = "(float[N,4] x) => (float[N,4] y) { a = Mul(x, k)  b = Mul(a, k)  c = Div(b, k)  y = Div(c, k) }"
    careless = Fp16Assignment(list("abcy"))
    monkeypatch.setattr("onnxopt.search.fp16.fit", lambda *_, **__: (careless, 0.0))
    with pytest.raises(CheckFailed, match="in true half precision, y has NaN or infinity"):
        onnxopt.optimize(model(text, k=3000.0), precision="fp16", **ALONE)


def test_verified_run_measures_once_and_equals_an_unverified_one(monkeypatch):
    evaluators, start = [], Evaluator.__init__
    monkeypatch.setattr(Evaluator, "__init__", lambda *args: evaluators.append(start(*args)))
    before = model(CANCELLING, big=1000.0, **MLP_WEIGHTS)
    result = onnxopt.optimize(before, precision="fp16", **ALONE)
    assert (result.report.check.method, len(evaluators)) == ("end to end", 1)
    assert 1e-4 < result.report.check.largest_error < 0.01
    assert result.model == onnxopt.optimize(before, precision="fp16", verify=False, **ALONE).model
