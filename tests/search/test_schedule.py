import onnx
import pytest

from onnxopt.report.files import write_report
from tests.kit import FakeTimer, assert_same, feed_for, model, optimize, run, weights

NETWORK = model(
    "(float[N,3,8,8] x) => (float[N,4,6,6] y) { c = Conv(x, w)  y = Erf(c) }", w=weights(4, 3, 3, 3)
)


def rows_in(data):
    """The size of the pieces in a serialized model, or None."""
    graph = onnx.ModelProto.FromString(data).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    return next((int(constants[node.input[1]]) for node in graph.node if node.op_type == "Greater"), None)


class TimerByRows(FakeTimer):
    def __init__(self, on_one_thread, on_two=None):
        self.tables, self.table = {None: on_one_thread, 2: on_two or on_one_thread}, on_one_thread
        super().__init__(lambda data, *_: self.table.get(rows_in(data), 1) / 1000)

    def race(self, entrants, *, threads=None, **settings):
        self.table = self.tables[threads]
        return super().race(entrants, **settings)


def tuned(timer, batch=32, **options):
    settings = {"tune": 30, "threads": 1, "shapes": {"x": (batch, 3, 8, 8)}, "only": ["schedule", "control"]}
    return optimize(NETWORK, timer=timer, **settings | options)


def test_the_best_size_is_found_reported_and_replayed(tmp_path):
    after, report = tuned(TimerByRows({1: 0.9, 2: 0.5, 4: 0.7, 8: 0.8}))
    (decision,) = report.tuning.decisions
    assert (decision.id, decision.chosen) == ("batch_in_pieces@graph", "2 rows")
    assert decision.milliseconds["2 rows"] == pytest.approx(0.5)
    assert any("pieces of 2 rows" in finding.text for finding in report.findings)
    write_report(report, tmp_path / "plan.json")
    assert tuned(FakeTimer(), plan=tmp_path / "plan.json")[0] == after

    again, _ = optimize(after, tune=30, shapes={"x": (32, 3, 8, 8)})
    feed = feed_for(NETWORK, {"N": 7})
    assert_same(run(NETWORK, feed), run(again, feed))


def test_no_loop_without_a_gain_or_without_a_batch():
    after, report = tuned(TimerByRows({1: 0.99}))
    assert rows_in(after.SerializeToString()) is None
    assert report.tuning.decisions[0].reason == "no faster"
    assert tuned(TimerByRows({1: 0.5}), batch=1)[1].tuning.decisions == []


def test_a_size_that_loses_on_two_threads_gives_way(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    _, report = tuned(TimerByRows({1: 0.5, 4: 0.7}, on_two={1: 1.3, 4: 0.9}))
    assert report.tuning.decisions[0].chosen == "4 rows"
