"""The tuner, on times that are made up from the ops in each model. All else is real."""

import pytest

from onnxopt.rewrite import Stage, op, rule
from tests import kit
from tests.kit import FakeTimer, model, weights


def network(channels=48):
    text = f"""(float[N,{channels},H,W] x) => (float[N,{channels},H,W] y) {{
        a = Conv<pads=[1,1,1,1]>(x, w)  r = Relu(a)  y = Conv<pads=[1,1,1,1]>(r, v) }}"""
    w, v = (weights(channels, channels, 3, 3, scale=0.05, seed=seed) for seed in range(2))
    return model(text, w=w, v=v)


def timer(alone=0.5, whole=0.5, small=0.5, megabytes=10):
    """A fast convolution takes these shares of the plain one's time, and this much memory."""

    def seconds_of(content, feed, is_region):
        share = alone if is_region else whole if feed["x"].shape[-1] == 28 else small
        return 0.01 * (share if b"Range" in content else 1)

    return FakeTimer(seconds_of, lambda content: megabytes if b"Range" in content else 10)


def optimize(proto=None, **options):
    defaults = {"shapes": {"x": (1, 48, 28, 28)}, "tune": 600, "timer": timer()}
    return kit.optimize(proto or network(), **defaults | options)


def decisions(report):
    return [each for each in report.tuning.decisions if each.rule == "fast_convolution"]


def test_winners_are_kept_checked_and_replayed(tmp_path):
    tuned, report = optimize()
    assert [each.chosen.split()[0] for each in decisions(report)] == ["Winograd"] * 2
    assert decisions(report)[0].milliseconds["as it is"] == 10
    assert (report.check.method, report.rollbacks) == ("end to end", [])
    assert "Range" in report.after.ops

    plan = tmp_path / "plan.json"
    plan.write_text(report.to_json())
    again, replayed = optimize(plan=plan, verify=False, timer=(idle := timer()))
    assert again == tuned and replayed.tuning == report.tuning
    assert idle.now() == 0


def test_equal_layers_are_timed_once():
    proto = network()
    proto.graph.node[1].op_type = "Softmax"
    assert len(decisions(optimize(proto, verify=False, timer=(counting := timer()))[1])) == 2
    assert counting.regions_timed == 1


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"alone": 1.5}, "no faster"),
        ({"whole": 1.0}, "the whole model is no faster with it"),
        ({"small": 1.2}, "it loses at another size"),
        ({"megabytes": 1e4}, "the peak memory would pass"),
    ],
)
def test_loser_is_dropped_with_its_reason(settings, reason):
    _, report = optimize(verify=False, timer=timer(**settings))
    assert [(each.chosen, each.reason[: len(reason)]) for each in decisions(report)] == [(None, reason)] * 2
    assert report.after.nodes == 2


@pytest.mark.parametrize("options", [{"tune": 0}, {"target": "portable"}, {"low_memory": True}])
def test_no_fast_convolution(options):
    assert "GatherElements" not in optimize(verify=False, **options)[1].after.ops


def test_a_variant_that_does_not_load_leaves_the_others_their_chance():
    @rule(op("Softplus", "x"), stage=Stage.CHOICE, variants=("broken", "sound"))
    def planted(g, x, variant):
        return g.replace(g.op("com.microsoft.NoSuchOp" if variant == "broken" else "Softplus", x))

    proto = model("(float[N,48,H,W] x) => (float[N,48,H,W] y) { y = Softplus(x) }")
    (decision,) = optimize(proto, rules=[planted])[1].tuning.decisions
    assert set(decision.milliseconds) == {"as it is", "sound"}
