"""`--plan`. The reports in plans/ were written by onnxopt 0.1.0, and must keep working."""

import copy
import functools
import json
from pathlib import Path

import numpy as np
import pytest

from onnxopt.errors import BadInput, CheckFailed
from onnxopt.rewrite import op, rule
from onnxopt.rules import catalog
from onnxopt.runtime.process import Runtime
from onnxopt.search.fingerprint import fingerprint
from tests.kit import FakeTimer, model, optimize, weights
from tests.search.networks import long_kernels, mlp, residual, samples

STORED = Path(__file__).with_name("plans")


def int8(proto, **options):
    return {"precision": "int8", "samples": samples(proto), "max_error": 0.08, **options}


@functools.cache
def tuned():
    timer = FakeTimer(lambda content, *_: 0.005 if b"GatherElements" in content else 0.01)
    result, report = optimize(long_kernels(), tune=60, timer=timer, verify=False)
    return result, report.to_json()


@pytest.fixture
def plan():
    return json.loads(tuned()[1])


@pytest.fixture
def replay(tmp_path):
    def run(plan, proto, encoding="utf-8", **options):
        text = plan if isinstance(plan, str) else json.dumps(plan)
        (path := tmp_path / "plan.json").write_text(text, encoding)
        return optimize(proto, **{"plan": path, "verify": False, **options})

    return run


def stored(name):
    return json.loads((STORED / f"{name}.json").read_text())


def applied(report):
    """The nodes at which a fast convolution was chosen. The journal must agree."""
    chosen = [each for each in report.tuning.decisions if each.chosen is not None]
    assert {each.id for each in chosen} <= {rewrite.id for rewrite in report.rewrites}
    return sorted(each.node for each in chosen if each.rule == "fast_convolution")


def not_applied(report):
    return [name for each in report.findings if each.topic == "plan" for name in each.data["decisions"]]


def decision_at(plan, node):
    return next(each for each in plan["tuning"]["decisions"] if each["id"] == f"fast_convolution@{node}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_plan_gives_the_same_model_in_any_encoding(replay, encoding):
    result, text = tuned()
    assert replay(text.replace("\n", "\r\n"), long_kernels(), encoding)[0] == result


def test_a_retrained_model_with_a_dead_filter_takes_the_plan(replay, plan):
    w = weights(64, 64, 15, scale=0.03, seed=7)
    w[3] = 0
    _, report = replay(plan, long_kernels(seed=5, w=w), verify=True)
    assert applied(report) == ["a", "y"] and not report.rollbacks


def test_a_release_with_a_new_rule_takes_the_plan(replay, plan):
    @rule(op("Softsign", "x"))
    def novelty(g, x):
        return g.replace(g.op("Tanh", x))

    _, report = replay(plan, long_kernels(), rules=[*catalog(), novelty])
    assert applied(report) == ["a", "y"] and "Softsign" not in report.after.ops


@pytest.mark.parametrize("other", [long_kernels(stride=2), long_kernels(v=weights(64, 64, 13)), mlp()])
def test_another_model_is_refused(replay, plan, other):
    with pytest.raises(BadInput, match="another model"):
        replay(plan, other)


@pytest.mark.parametrize("change", [{"id": "fast_convolution@elsewhere"}, {"chosen": "Strassen"}])
@pytest.mark.parametrize("is_old", [False, True])
def test_a_decision_that_is_gone_is_named_and_not_reported_as_applied(replay, plan, change, is_old):
    plan = stored("long_kernels") if is_old else plan
    (decision := decision_at(plan, "a")).update(change)
    _, report = replay(plan, long_kernels())
    assert applied(report) == ["y"] and not report.faults
    assert not_applied(report) == [f"{decision['id']} ({decision['chosen']})"]


def test_a_plan_of_which_nothing_applies_is_refused(replay, plan):
    with pytest.raises(BadInput, match=r"Nothing that .* chose applies.*fast_convolution@a"):
        replay(plan, long_kernels(), skip=["fast_convolution"])


def test_a_plan_that_chose_nothing_is_taken(replay, plan):
    for decision in plan["tuning"]["decisions"]:
        decision["chosen"] = None
    assert replay(plan, long_kernels())[1].after.nodes == 3


def test_an_old_plan_of_choices(replay):
    _, report = replay(stored("long_kernels"), long_kernels(), verify=True)
    assert applied(report) == ["a", "y"] and not not_applied(report)
    assert report.tuning.fingerprint == fingerprint(long_kernels())
    with pytest.raises(BadInput, match="Nothing that"):
        replay(stored("long_kernels"), long_kernels(stride=2))


@pytest.mark.parametrize(
    ("make", "forms"), [(mlp, dict.fromkeys("ay", "per_tensor")), (residual, dict.fromkeys("acy", "static"))]
)
def test_an_old_plan_of_int8(replay, make, forms):
    _, report = replay(stored(make.__name__), make(), **int8(make(), verify=True))
    assert report.tuning.int8 == forms and 0 < report.check.largest_error < 0.08


def test_an_old_plan_of_int8_for_another_model_is_refused(replay):
    with pytest.raises(BadInput, match="Nothing that"):
        replay(stored("mlp"), residual(), **int8(residual()))


@pytest.mark.parametrize("target", ["ort-cpu", "portable"])
def test_a_plan_of_int8_gives_the_same_bytes_and_is_judged_again(replay, target):
    first, report = optimize(mlp(), **int8(mlp(), target=target, verify=False))
    plan = report.to_dict()
    assert report.tuning.converted == 2
    assert replay(plan, mlp(), **int8(mlp(), target=target))[0] == first
    assert replay(plan, mlp(seed=1), **int8(mlp(), target=target))[1].tuning.int8 == report.tuning.int8
    with pytest.raises(CheckFailed, match="over the budget"):
        replay(plan, mlp(), **int8(mlp(), target=target, max_error=1e-4))
    with pytest.raises(BadInput, match="was made with --precision int8"):
        replay(plan, mlp())

    plan["tuning"]["int8"]["a"] = "ternary"
    _, report = replay(plan, mlp(), **int8(mlp(), target=target))
    assert list(report.tuning.int8) == ["y"] and not_applied(report) == ["a in int8 (ternary)"]


def cancelling(seed=0, gain=1):
    """In half, `up` would lose the digits of `b`."""
    text = """(float[N,40] x) => (float[N,40] y) {
        a = MatMul(x, w)  b = Tanh(a)  up = Add(b, big)  down = Sub(up, big)  c = Relu(down)  y = MatMul(c, v) }"""
    return model(text, big=1000.0, w=weights(40, 40, seed=seed), v=gain * weights(40, 40, seed=seed + 1))


@pytest.mark.parametrize("precision", ["fp16", "fp16-weights"])
def test_a_plan_of_fp16_gives_the_same_bytes_with_no_search(replay, monkeypatch, precision):
    options = {"precision": precision, "only": ["dead_weights"], "samples": samples(cancelling())}
    first, report = optimize(cancelling(), verify=False, **options)
    assert report.tuning.converted and ("up" in report.tuning.fp16.kept_nodes) == (precision == "fp16")
    monkeypatch.delattr("onnxopt.search.fp16.fit")
    again, replayed = replay(report.to_json(), cancelling(), **options)
    assert again == first and replayed.tuning == report.tuning
    with pytest.raises(CheckFailed, match="over the budget"):
        replay(report.to_json(), cancelling(), max_error=1e-6, **options)


def test_a_plan_of_fp16_yields_to_the_ranges_of_a_retrained_model(replay):
    options = {"precision": "fp16", "only": ["dead_weights"]}
    plan = optimize(cancelling(), verify=False, **options)[1].to_json()
    _, report = replay(plan, cancelling(seed=3, gain=1e4), verify=True, **options)
    assert "y" in report.tuning.fp16.kept_nodes and not_applied(report) == ["y in fp16"]


def test_a_bad_plan_is_refused_before_the_model_is_run(replay, plan, monkeypatch):
    monkeypatch.delattr(Runtime, "call")
    with pytest.raises(BadInput, match="another model"):
        replay(plan, long_kernels(stride=2), verify=True)


def damaged(plan):
    """Copies of the plan, each with one field missing or of a wrong type."""
    paths = [("format_version",), ("precision",), ("tuning",), ("tuning", "decisions", 0)]
    paths += [("tuning", name) for name in plan["tuning"]]
    paths += [("tuning", "decisions", 0, name) for name in plan["tuning"]["decisions"][0]]
    paths += [("tuning", "decisions", 0, "milliseconds", "as it is")]
    for *way, last in paths:
        is_optional = isinstance(last, int) or last in ("as it is", "guard", "tuned_for")
        is_nullable = last in ("tuning", "chosen", "int8", "fp16", "guard", "tuned_for")
        for wrong in ([[1]], True, float("nan"), *[None] * (not is_nullable), *[...] * (not is_optional)):
            holder = functools.reduce(lambda at, key: at[key], way, other := copy.deepcopy(plan))
            holder[last] = wrong
            if wrong is ...:
                del holder[last]
            yield other


def test_a_damaged_plan_is_refused(replay, plan):
    for each in (*damaged(plan), *damaged(stored("long_kernels")), "", "[1]", "[" * 100_000, tuned()[1][:-9]):
        with pytest.raises(BadInput, match="is no plan"):
            replay(each, long_kernels())


def test_damaged_findings_of_an_old_plan_are_refused(replay):
    plan = stored("mlp")
    plan["findings"][1]["data"]["form"] = 8
    with pytest.raises(BadInput, match=r"findings\[1\].data.form is not a string"):
        replay(plan, mlp(), **int8(mlp()))


def test_a_newer_format_is_refused_and_a_newer_field_is_not(replay, plan):
    plan["tuning"]["novelty"] = decision_at(plan, "a")["novelty"] = 1
    assert applied(replay(plan, long_kernels())[1]) == ["a", "y"]
    with pytest.raises(BadInput, match="has format 2"):
        replay(plan | {"format_version": 2}, long_kernels())


def network(*, alpha=0.1, gain=2.0, axes=(1,), scales=(1, 1, 2.0), branch="Neg(r)", size=8, name="w", seed=0):
    text = f"""(float[N,4,{size}] x, bool c) => (float[N,1,T] y) {{
        k = Constant<value = float {{{gain}}}>()  a = Conv(x, {name})  m = Mul(a, k)  l = LeakyRelu<alpha={alpha}>(m)
        u = Resize(l, "", scales)  r = ReduceSum(u, axes)
        y = If(c) <then_branch = t () => (float[N,1,T] p) {{ p = {branch} }}, else_branch = e () => (float[N,1,T] q) {{ q = Abs(r) }}> }}"""
    return model(text, axes=axes, scales=scales, steps=np.int64(seed), **{name: weights(4, 4, 1, seed=seed)})


@pytest.mark.parametrize(
    "change", [{"alpha": 0.2}, {"axes": (2,)}, {"scales": (1, 1, 3.0)}, {"branch": "Exp(r)"}, {"size": 9}]
)
def test_the_fingerprint_covers_the_structure(change):
    assert fingerprint(network(**change)) != fingerprint(network())


def test_the_fingerprint_leaves_out_weights_and_names():
    other = network(gain=3.0, name="kernel", seed=1)
    other.graph.initializer.reverse()
    other.producer_name = "another exporter"
    assert fingerprint(other) == fingerprint(network())


def test_the_fingerprint_never_changes():
    """Stored plans hold it."""
    assert fingerprint(network()) == "14d5edd6652b1168f536f15050002013"
