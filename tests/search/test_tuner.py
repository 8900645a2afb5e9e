"""The clock is replaced: a model's time is made up from the ops in it, and all else is real."""

import dataclasses
import json
from pathlib import Path

import pytest

import onnxopt
from onnxopt.rewrite import Stage, op, rule
from onnxopt.runtime import timing
from tests.kit import model, weights


def network(channels=48):
    text = f"""(float[N,{channels},H,W] x) => (float[N,{channels},H,W] y) {{
        a = Conv<pads=[1,1,1,1]>(x, w)  r = Relu(a)  y = Conv<pads=[1,1,1,1]>(r, v) }}"""
    w, v = (weights(channels, channels, 3, 3, scale=0.05, seed=seed) for seed in range(2))
    return model(text, w=w, v=v)


@dataclasses.dataclass
class Clock:
    """The time of a fast convolution, as a share of the plain one's."""

    alone: float = 0.5
    whole: float = 0.5
    small: float = 0.5
    megabytes: float = 10
    timed_alone: int = 0

    def race(self, runtime, entrants, threads, outputs=False, **_):
        real = timing.race(runtime, entrants, threads, seconds=0, rounds=(1, 1), outputs=outputs)
        self.timed_alone += outputs

        def seconds(runnable, feed):
            share = self.alone if outputs else self.whole if feed["x"].shape[-1] == 28 else self.small
            return 0.01 * (share if is_fast(runnable) else 1)

        return dataclasses.replace(real, rounds=[[seconds(*entrant) for entrant in entrants]] * 7)


def is_fast(runnable):
    return b"GatherElements" in (
        runnable.model.read_bytes() if isinstance(runnable.model, Path) else runnable.model
    )


@pytest.fixture
def clock(monkeypatch):
    fake = Clock()
    for module in ("engine.proof", "search.choices.survey", "search.choices.workbench"):
        monkeypatch.setattr(f"onnxopt.{module}.race", fake.race)
    monkeypatch.setattr(
        "onnxopt.search.choices.workbench.peak_megabytes", lambda runnable, *_: fake.megabytes
    )
    return fake


def optimize(proto=None, **options):
    return onnxopt.optimize(proto or network(), **{"shapes": {"x": (1, 48, 28, 28)}, "tune": 600, **options})


def decisions(report):
    return [each for each in report.tuning.decisions if each.rule == "fast_convolution"]


def test_winners_are_kept_checked_and_replayed(clock, tmp_path):
    tuned, report = optimize()
    assert [each.chosen.split()[0] for each in decisions(report)] == ["Winograd"] * 2
    assert decisions(report)[0].milliseconds["as it is"] == 10
    assert (report.check.method, report.rollbacks) == ("end to end", [])
    assert "Conv" not in report.after.ops

    plan = tmp_path / "plan.json"
    plan.write_bytes(report.to_json().replace("\n", "\r\n").encode("utf-8-sig"))
    timed = clock.timed_alone
    assert onnxopt.optimize(network(), plan=plan, verify=False).model == tuned
    assert clock.timed_alone == timed
    with pytest.raises(onnxopt.BadInput, match="another model"):
        onnxopt.optimize(network(32), plan=plan)


def test_equal_layers_are_timed_once(clock):
    proto = network()
    proto.graph.node[1].op_type = "Softsign"
    assert len(decisions(optimize(proto, verify=False).report)) == 2
    assert clock.timed_alone == 1


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"alone": 1.5}, "no faster"),
        ({"whole": 1.0}, "the whole model is no faster with it"),
        ({"small": 1.2}, "it loses at another size"),
        ({"megabytes": 1e4}, "the peak memory would pass"),
    ],
)
def test_loser_is_dropped_with_its_reason(clock, settings, reason):
    vars(clock).update(settings)
    report = optimize(verify=False).report
    assert [(each.chosen, each.reason[: len(reason)]) for each in decisions(report)] == [(None, reason)] * 2
    assert report.after.nodes == 2


@pytest.mark.parametrize("options", [{"tune": 0}, {"target": "portable"}, {"low_memory": True}])
def test_no_fast_convolution(clock, options):
    assert "GatherElements" not in optimize(verify=False, **options).report.after.ops


@pytest.mark.parametrize("text", ["", "[1]", json.dumps({"tuning": {"decisions": [{"id": 1}]}})])
def test_file_that_is_no_plan(tmp_path, text):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(onnxopt.BadInput, match="is no plan"):
        optimize(plan=tmp_path / "plan.json")


def test_a_variant_that_does_not_load_leaves_the_others_their_chance(clock, monkeypatch):
    @rule(op("Softplus", "x"), stage=Stage.CHOICE, variants=("broken", "sound"))
    def planted(g, x, variant):
        return g.replace(g.op("com.microsoft.NoSuchOp" if variant == "broken" else "Softplus", x))

    monkeypatch.setattr("onnxopt.api.optimizing.catalog", lambda: (planted,))
    (decision,) = optimize(
        model("(float[N,48,H,W] x) => (float[N,48,H,W] y) { y = Softplus(x) }")
    ).report.tuning.decisions
    assert set(decision.milliseconds) == {"as it is", "sound"}
