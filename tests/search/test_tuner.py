"""The tuner, on times that are made up from the ops in each model. All else is real."""

import numpy as np
import pytest

from onnxopt.report import words
from onnxopt.rewrite import Stage, op, rule
from onnxopt.search.choices import measuring
from tests import kit
from tests.kit import FakeTimer, model, weights


def network(channels=48):
    text = f"""(float[N,{channels},H,W] x) => (float[N,{channels},H,W] y) {{
        a = Conv<pads=[1,1,1,1]>(x, w)  r = Relu(a)  y = Conv<pads=[1,1,1,1]>(r, v) }}"""
    w, v = (weights(channels, channels, 3, 3, scale=0.05, seed=seed) for seed in range(2))
    return model(text, w=w, v=v)


def timer(alone=0.5, whole=0.5, guarded=0.5, megabytes=10):
    """A fast convolution takes these shares of the plain one's time, and this much memory."""

    def seconds_of(content, feed, is_region):
        share = alone if is_region else guarded if b"then_branch" in content else whole
        return 0.01 * (share if b"Range" in content else 1)

    return FakeTimer(seconds_of, lambda content: megabytes if b"Range" in content else 10)


def optimize(proto=None, **options):
    defaults = {"shapes": {"x": (1, 48, 28, 28)}, "tune": 600, "timer": timer()}
    return kit.optimize(proto or network(), **defaults | options)


def decisions(report, rule="fast_convolution"):
    return [each for each in report.tuning.decisions if each.rule == rule]


def test_winners_are_kept_guarded_checked_and_replayed(tmp_path):
    tuned, report = optimize()
    assert [each.chosen.split()[0] for each in decisions(report)] == ["Winograd"] * 2
    assert decisions(report)[0].milliseconds["as it is"] == 10
    assert (report.check.method, report.rollbacks) == ("end to end", [])
    assert report.tuning.guard.peaks == {"x": 512}
    assert words.facts(report)["tuned for"].startswith("x:1,48,28,28, on 1 thread")

    plan = tmp_path / "plan.json"
    plan.write_text(report.to_json())
    again, replayed = optimize(plan=plan, verify=False, timer=(idle := timer()))
    assert again == tuned and replayed.tuning == report.tuning
    assert idle.now() == 0


def test_equal_layers_are_timed_once():
    proto = network()
    proto.graph.node[1].op_type = "Softmax"
    assert len(decisions(optimize(proto, verify=False, timer=(counting := timer(alone=2)))[1])) == 2
    assert counting.regions_timed == 1


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"alone": 1.5}, "no faster"),
        ({"whole": 1.0}, "the whole model is no faster with it"),
        ({"guarded": 1.0}, "it needs a guard, with which the model is no faster"),
        ({"megabytes": 1e4}, "the peak memory would pass"),
    ],
)
def test_loser_is_dropped_with_its_reason(settings, reason):
    _, report = optimize(verify=False, timer=timer(**settings))
    assert [(each.chosen, each.reason[: len(reason)]) for each in decisions(report)] == [(None, reason)] * 2
    assert (report.after.nodes, report.tuning.guard) == (2, None)


@pytest.mark.parametrize("options", [{"tune": 0}, {"target": "portable"}, {"low_memory": True}])
def test_no_fast_convolution(options):
    assert "Range" not in optimize(verify=False, **options)[1].after.ops


@rule(op("Softsign", "x"), stage=Stage.CHOICE, variants=("Div", "Neg"))
def spelled_out(g, x, variant):
    """Two forms that a made-up timer can tell by their ops."""
    plain = g.op("Div", x, g.op("Add", g.op("Abs", x), 1.0))
    return g.replace(plain if variant == "Div" else g.op("Neg", g.op("Neg", plain)))


SOFTSIGN = "(float[1,L] x) => (float[1,L] y) { y = Softsign(x) }"


def tuned_softsign(seconds_of, text=SOFTSIGN, **options):
    settings = {"shapes": {"x": (1, 64)}, "timer": FakeTimer(seconds_of), "verify": False} | options
    return kit.optimize(model(text), rules=[spelled_out], tune=600, **settings)


def test_a_variant_that_does_not_load_leaves_the_others_their_chance():
    @rule(op("Softsign", "x"), stage=Stage.CHOICE, variants=("broken", "sound"))
    def planted(g, x, variant):
        return g.replace(g.op("com.microsoft.NoSuchOp" if variant == "broken" else "Softsign", x))

    (decision,) = optimize(model(SOFTSIGN), rules=[planted], shapes={})[1].tuning.decisions
    assert set(decision.milliseconds) == {"as it is", "sound"}


@pytest.mark.parametrize(("lengths", "chosen"), [((8, 8, 8, 512), "Neg"), ((8, 512, 512, 512), "Div")])
def test_the_variant_with_the_least_time_over_the_workload_wins(lengths, chosen):
    def seconds_of(content, feed, _):
        is_short = next(iter(feed.values())).size < 64
        return 0.01 if b"Div" not in content else 0.002 if (b"Neg" in content) == is_short else 0.008

    samples = [{"x": weights(1, length, seed=seed)} for seed, length in enumerate(lengths)]
    _, report = tuned_softsign(seconds_of, samples=samples, shapes={}, verify=True)
    assert report.tuning.decisions[0].chosen == chosen
    timed = {size.timing.shapes["x"][1]: (size.share, size.timing.speedup.median) for size in report.workload}
    common, rare = (8, 512) if chosen == "Neg" else (512, 8)
    assert timed == {common: pytest.approx((0.75, 5)), rare: pytest.approx((0.25, 1.25))}
    assert report.timing == report.workload[0].timing


def test_several_shapes_are_each_tuned_for_and_timed():
    shapes = {"x": [(1, 8), (1, 10)]}
    _, report = tuned_softsign(lambda content, *_: 1 / (1 + (b"Div" in content)), shapes=shapes, verify=True)
    assert report.tuning.tuned_for.shapes == [{"x": [1, 10]}, {"x": [1, 8]}]
    facts = words.facts(report)
    assert "2.00x" in facts["size 1"] and "at x:1,8; 50% of the runs" in facts["size 2"]


@pytest.mark.parametrize(
    ("on_two", "is_kept", "words_on_it"),
    [
        (1.2, False, "thread"),
        (1.06, True, "cost 6%, so tune with --threads 2 to run there"),
        (1.0, True, "no slower on 2"),
    ],
)
def test_a_choice_that_loses_on_two_threads_is_dropped(on_two, is_kept, words_on_it, monkeypatch):
    class ByThreads(FakeTimer):
        def race(self, entrants, threads=None, **settings):
            share = on_two if threads == 2 else 0.5
            self.seconds_of = lambda content, *_: 0.01 * (share if b"Div" in content else 1)
            return super().race(entrants, **settings)

    monkeypatch.setattr("onnxopt.search.threads.usable_cores", lambda: 2)
    _, report = tuned_softsign(None, timer=ByThreads())
    tuning = report.tuning
    assert tuning.decisions[0].reason == ("faster" if is_kept else "the model loses with it on two threads")
    assert words.facts(report)["tuned for"].endswith(words_on_it)


@pytest.mark.parametrize(
    ("nodes", "tuned"),
    [
        (
            """y = If(c) <then_branch = t () => (float[1,L] a) { a = Softsign(x) },
                          else_branch = e () => (float[1,L] b) { b = Softsign(x) }>""",
            ["a"],
        ),
        (
            """n = Constant<value_int=3>()  y = Loop(n, c, x) <body = f (int64 i, bool go, float[1,L] s)
                => (bool on, float[1,L] a) { on = Identity(go)  a = Softsign(s) }>""",
            ["a"],
        ),
    ],
)
def test_subgraphs_are_tuned_where_the_workload_goes(nodes, tuned):
    fed = []

    def seconds_of(content, feed, is_region):
        fed.extend(feed.values() if is_region else ())
        return 0.005 if b"Div" in content else 0.01

    x, text = weights(1, 64), f"(float[1,L] x, bool c) => (float[1,L] y) {{ {nodes} }}"
    _, report = tuned_softsign(seconds_of, text, samples=[{"x": x, "c": np.array(True)}], verify=True)
    assert [each.node for each in report.tuning.decisions if each.chosen] == tuned
    assert report.after.ops["Div"] == 1 and not report.rollbacks
    arriving = x / (1 + 2 * abs(x)) if "Loop" in nodes else x
    np.testing.assert_allclose(fed[0], arriving, rtol=1e-5)


def test_memory_that_no_weight_explains_is_not_sought_choice_by_choice():
    layers = "  ".join(f"x{at + 1} = Conv<pads=[1,1,1,1]>(x{at}, w)" for at in range(9))
    text = f"(float[N,48,H,W] x0) => (float[N,48,H,W] x9) {{ {layers} }}"
    proto = model(text, w=weights(48, 48, 3, 3, scale=0.05))
    fake, peaks = timer(), []
    fake.megabytes_of = lambda content: peaks.append(b"Range" in content) or (120.001 if peaks[-1] else 10)
    _, report = optimize(proto, shapes={"x0": (1, 48, 28, 28)}, verify=False, timer=fake)
    assert {each.reason for each in decisions(report)} == {"the peak memory would pass 120 MB"}
    assert 2 < sum(peaks) < len(decisions(report))


def test_a_slow_trace_leaves_time_for_the_races(monkeypatch):
    fake = timer(alone=2)
    monkeypatch.setattr(measuring, "_ALWAYS_TIMED", 0)
    monkeypatch.setattr(
        measuring.CandidateTimer, "_trace_all", lambda *_: setattr(fake, "clock", fake.clock + 600)
    )
    assert [each.reason for each in decisions(optimize(verify=False, timer=fake)[1])] == ["no faster"] * 2
