"""Guards: which inputs reach the tuned branch, and what the two branches share."""

import json

import numpy as np
import onnx
import pytest

from onnxopt.graph.protos import all_nodes, graphs
from onnxopt.graph.values import constant
from onnxopt.rewrite import Stage, const, op, rule
from onnxopt.search.guard.envelope import SizeBound, peak_limit
from tests import kit
from tests.kit import FakeTimer, model, run, weights
from tests.search.test_tuner import network
from tests.search.test_tuner import optimize as optimize_convolutions

# A tuned branch that adds this to its result can be told from the plain one, and still passes the check.
MARK = 2.0**-20


def marking(*, spreads=False, error=MARK):
    @rule(op("Relu", "x"), stage=Stage.CHOICE, spreads=spreads)
    def marked(g, x):
        return g.replace(g.op("Add", g.op("Max", x, 0.0), error))

    return marked


def tuned(loses=lambda shape: False, text=None, rules=None, seconds=0.001, constants=None, **options):
    """A model in which the choice halves the time, or doubles it at the shapes where it `loses`."""

    def seconds_of(content, feed, _):
        is_tuned = b"Max" in content or b"Gemm" in content
        return seconds * (1 if not is_tuned else 2 if loses(next(iter(feed.values())).shape) else 0.5)

    proto = model(text or "(float[N,2,H,W] x) => (float[N,2,H,W] y) { y = Relu(x) }", **constants or {})
    settings = {"shapes": {"x": (1, 2, 64, 64)}, "tune": 600, "timer": FakeTimer(seconds_of)} | options
    return kit.optimize(proto, rules=rules or [marking()], **settings)


def takes_tuned_branch(proto, shape, pixel=-1.0):
    x = np.full(shape, -1, np.float32)
    x.flat[-1] = pixel
    return bool(run(proto, {"x": x}, optimized=True)[0].flat[0] == MARK)


def test_a_choice_that_loses_nowhere_gets_no_guard():
    _, report = tuned()
    assert report.tuning.guard is None and report.after.ops == {"Max": 1, "Add": 1}


@pytest.mark.parametrize(
    ("loses", "bound", "inside", "outside"),
    [
        (lambda s: s[0] >= 32, SizeBound("x", [0], None, 11), (11, 2, 64, 64), (12, 2, 64, 64)),
        (lambda s: s[2] * s[3] > 8192, SizeBound("x", [2, 3], None, 8192), (1, 2, 64, 128), (1, 2, 91, 91)),
        (lambda s: s[2] == s[3] < 40, SizeBound("x", [2, 3], 2048, None), (1, 2, 32, 64), (1, 2, 45, 45)),
    ],
)
def test_a_choice_that_loses_at_another_size_is_kept_behind_a_guard(loses, bound, inside, outside):
    proto, report = tuned(loses)
    assert (report.tuning.guard.sizes, report.tuning.guard.peaks, report.rollbacks) == ([bound], {}, [])
    assert takes_tuned_branch(proto, inside) and not takes_tuned_branch(proto, outside)


def test_an_input_of_unknown_rank_still_takes_any_rank():
    text = "(float[] x) => (float[] y) { y = Relu(x) }"
    proto, report = tuned(lambda shape: shape[-1] > 100, text, shapes={"x": (1, 64)}, verify=False)
    assert report.tuning.guard.sizes == [SizeBound("x", [1], None, 128)]
    assert [takes_tuned_branch(proto, shape) for shape in [(1, 64), (1, 200), (5,)]] == [True, False, True]


def test_a_guard_is_not_worth_a_small_gain():
    def seconds_of(content, feed, _):
        return 0.001 * (1 if b"Max" not in content else 0.965 if len(next(iter(feed.values()))) == 1 else 2)

    (decision,) = tuned(timer=FakeTimer(seconds_of), verify=False)[1].tuning.decisions
    assert decision.reason == "it needs a guard, and gains too little for that"


def test_the_plain_branch_keeps_the_choices_that_do_not_lose():
    def seconds_of(content, feed, _):
        is_batch = len(next(iter(feed.values()))) > 1
        return 0.01 - 0.002 * (b"Gemm" in content) + (0.005 if is_batch else -0.003) * (b"Max" in content)

    text = "(float[N,40] x) => (float[N,40] y) { a = Relu(x)  y = MatMul(a, w) }"
    settings = {"constants": {"w": weights(40, 40)}, "shapes": {}, "timer": FakeTimer(seconds_of)}
    _, report = tuned(text=text, rules=[marking(), transposed], verify=False, **settings)
    assert report.tuning.guard.choices == ["marked@a"]
    assert (report.after.ops["Gemm"], report.after.ops["Relu"]) == (1, 1)


def test_a_size_of_the_workload_at_which_the_choice_loses_is_left_outside():
    shapes = {"x": [(1, 2, 64, 64), (1, 2, 64, 64), (1, 2, 64, 64), (1, 2, 64, 40)]}
    proto, _ = tuned(lambda shape: shape[2:] == (64, 40), shapes=shapes, verify=False)
    assert takes_tuned_branch(proto, (1, 2, 64, 64)) and not takes_tuned_branch(proto, (1, 2, 64, 40))


def test_a_thin_image_and_a_size_too_slow_to_time_take_the_plain_branch():
    proto, _ = tuned(lambda shape: shape[2] < 8, rules=[marking(spreads=True)], seconds=1, verify=False)
    shapes = [(1, 2, 64, 64), (1, 2, 1024, 4), (4, 2, 64, 64), (1, 2, 2, 1024), (32, 2, 64, 64)]
    assert [takes_tuned_branch(proto, shape) for shape in shapes] == [True, True, True, False, False]


def test_an_area_too_large_to_time_is_admitted_if_the_gain_has_held():
    proto, report = tuned(rules=[marking(spreads=True)], seconds=1.5, verify=False)
    assert report.tuning.guard.sizes == [SizeBound("x", [0], None, 16)]
    assert takes_tuned_branch(proto, (1, 2, 512, 512))


def test_no_data_takes_the_plain_branch_and_an_empty_input_runs():
    proto, _ = tuned(rules=[marking(spreads=True)])
    pixels = [255, -255, -999, -9999, -3.4e38, 3.4e38, np.inf, np.nan]
    assert [takes_tuned_branch(proto, (1, 2, 9, 9), each) for each in pixels] == [True] * 2 + [False] * 6
    assert run(proto, {"x": np.zeros((0, 2, 9, 9), np.float32)})[0].shape == (0, 2, 9, 9)


def test_the_peak_limit_follows_the_samples_but_not_their_no_data():
    noise = weights(10_000, scale=1)
    holed = np.where(np.arange(10_000) % 3, noise, -9999)
    assert peak_limit([noise]) == peak_limit([holed]) == peak_limit([noise, noise * np.nan]) == 64
    assert peak_limit([noise * 1024]) == 65536
    assert peak_limit([np.append(noise, 200)]) == 512 == peak_limit([np.zeros(3)])


def test_a_fast_convolution_keeps_no_data_within_the_kernel_and_stores_its_weights_once():
    before = network()
    after, _ = optimize_convolutions(before, verify=False)
    assert after.ByteSize() < 1.3 * before.ByteSize()
    for pixel in (-9999, -3.4e38, np.nan):
        x = weights(1, 48, 28, 28)
        x[0, 0, 9, 9] = pixel
        want, got = (run(proto, {"x": x}, optimized=True)[0] for proto in (before, after))
        want[..., 7:12, 7:12] = got[..., 7:12, 7:12] = 0
        np.testing.assert_allclose(got, want, atol=1e-5)


@rule(op("MatMul", "x", const("w")), stage=Stage.CHOICE)
def transposed(g, x, w):
    return g.replace(g.op("Gemm", x, constant(w).T.copy(), transB=1))


def large_weights(proto):
    return [t for graph in graphs(proto.graph) for t in graph.initializer if np.prod(t.dims) > 1024]


def test_only_what_differs_is_in_the_branches():
    text = """(float[N,40] x) => (float[N,40] y, float[N,40] side) {
        a = Sin(x)  b = MatMul(a, w)  side = Cos(b)  c = MatMul(side, w)  d = Mul(c, a)  y = Tanh(d) }"""
    proto, report = tuned(
        lambda shape: shape[0] > 2, text, [transposed], constants={"w": weights(40, 40)}, shapes={}
    )
    assert [node.op_type for node in proto.graph.node if node.op_type in ("Sin", "Cos", "Mul", "Tanh")] == [
        "Sin", "Mul", "Tanh",
    ]  # fmt: skip
    assert (report.after.ops["Cos"], report.after.ops["MatMul"], report.rollbacks) == (2, 2, [])
    onnx.checker.check_model(proto, full_check=True)


def test_weights_inside_a_subgraph_are_stored_once():
    text = """(float[N,1200] x, bool c) => (float[N,1200] y) {
        y = If(c) <then_branch = t () => (float[N,1200] a) { k = Constant<value = float {0}>()
                                                             m = Mul(x, k)  a = Relu(m) },
                   else_branch = e () => (float[N,1200] b) { b = Neg(x) }> }"""
    before = model(text)
    before.graph.node[0].attribute[0].g.node[0].attribute[0].t.CopyFrom(
        onnx.numpy_helper.from_array(weights(1200))
    )
    sample = {"x": weights(1, 1200), "c": np.array(True)}
    timer = FakeTimer(lambda content, *_: 0.005 if b"Max" in content else 0.01)
    after, report = kit.optimize(
        before, rules=[marking(spreads=True)], samples=[sample], tune=600, timer=timer
    )
    assert report.after.ops["Mul"] == 2 and len(large_weights(after)) == 1 and not report.rollbacks


def test_the_check_runs_the_branch_that_no_trial_takes(monkeypatch):
    from onnxopt.search.guard import branching

    def faulty(g, condition, then, otherwise):
        return sound(g, condition, then, lambda: [g.op("Neg", value) for value in otherwise()])

    sound = branching.if_else
    monkeypatch.setattr(branching, "if_else", faulty)
    _, report = tuned(lambda shape: shape[0] >= 32)
    assert [rollback.rule for rollback in report.rollbacks] == ["guard"]
    assert report.after.ops == {"Relu": 1}
    assert report.tuning.decisions[0].reason == "its guard was rolled back"


def test_a_second_run_tunes_inside_our_own_guard():
    text = "(float[N,40] x) => (float[N,40] y) { a = MatMul(x, w)  b = Relu(a)  y = MatMul(b, w) }"
    first, _ = tuned(lambda s: s[0] > 2, text, [transposed], constants={"w": weights(40, 40)}, shapes={})
    timer = FakeTimer(lambda content, *_: 0.005 if b"Max" in content else 0.01)
    second, report = kit.optimize(first, rules=[marking()], tune=600, timer=timer)
    assert [each.chosen for each in report.tuning.decisions] == [""]
    assert sorted(n.op_type for n in all_nodes(second) if n.op_type in ("Max", "Relu")) == ["Max", "Relu"]


def test_a_stored_guard_that_does_not_fit_the_inputs_is_named(tmp_path):
    plan = tuned(lambda shape: shape[0] >= 32, verify=False)[1].to_dict()
    plan["tuning"]["guard"]["sizes"][0]["axes"] = [7]
    (path := tmp_path / "plan.json").write_text(json.dumps(plan))
    _, report = tuned(plan=path)
    assert "could not be applied: the guard for x[7] ≤ 11" in report.findings[-1].text
