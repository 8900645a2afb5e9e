import functools

import numpy as np
import onnx
import pytest

from onnxopt.analysis.nesting import if_else, recomputed
from onnxopt.graph.nodes import subgraphs
from onnxopt.graph.protos import graphs
from onnxopt.report.files import write_report
from onnxopt.rewrite import WHOLE_GRAPH, Stage, rule
from onnxopt.rules.schedule.pieces import batch_in_pieces
from tests.kit import FakeTimer, assert_same, feed_for, model, optimize, run, weights
from tests.rules.test_pieces import shrinking
from tests.rules.test_trimming import MASKED_MEAN, encoder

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
    monkeypatch.setattr("onnxopt.search.threads.usable_cores", lambda: 2)
    _, report = tuned(TimerByRows({1: 0.5, 4: 0.7}, on_two={1: 1.3, 4: 0.9}))
    assert report.tuning.decisions[0].chosen == "4 rows"


def test_texts_are_sorted_trimmed_and_quantized():
    before, lengths = encoder(MASKED_MEAN), np.arange(1, 9)[:, None]
    samples = [
        feed_for(before, {"N": 8, "S": 8, "keep": np.arange(8) < np.roll(lengths, seed)}, seed)
        for seed in range(8)
    ]

    def seconds(data, feed, is_region):
        return (
            (0.5 if rows_in(data) == 4 else 1)
            * (0.3 if b"MatMulInteger" in data or b"Quantize" in data else 1)
            / 1000
        )

    after, report = optimize(
        before, timer=FakeTimer(seconds), tune=30, samples=samples, precision="int8", max_error=0.3
    )
    assert report.tuning.decisions[0].chosen == "4 rows by length" and report.tuning.int8
    assert {"trim_padding", "quantize", "batch_in_pieces"} <= {each.rule for each in report.rewrites}
    assert not report.rollbacks
    assert_same(run(before, samples[0]), run(after, samples[0]), tolerance=0.3)


def test_strips_are_tried_only_on_a_large_input():
    text = "(float[N,3,H,W] x) => (float[N,3,H,W] y) { c = Conv(x, a)  t = Erf(c)  y = Conv<pads=[1,1,1,1]>(t, b) }"
    before = model(text, a=weights(64, 3, 1, 1), b=weights(3, 64, 3, 3))
    timer = FakeTimer(lambda data, *_: 0.0005 if b"Loop" in data else 0.001)

    def decisions(height):
        settings = {"shapes": {"x": (1, 3, height, 256)}, "only": ["schedule"], "verify": False}
        return optimize(before, timer=timer, tune=30, **settings)[1].tuning.decisions

    assert [(each.rule, each.reason) for each in decisions(256)] == [("chain_in_strips", "faster")]
    assert decisions(64) == []


def test_a_guard_round_all_layers_leaves_the_runner_up():
    def seconds(data, feed, is_region):
        loops = data.count(b"\x22\x04Loop")
        return {0: 1, 1: 0.8, 2: 0.6}[loops] / 1000

    models = []

    @rule(WHOLE_GRAPH)
    def note_the_model(g, graph):
        models.append(g.model)

    @rule(WHOLE_GRAPH, stage=Stage.FUSE)
    def guard(g, graph):
        """Like a real guard, it is not in the copies on which the pieces are timed."""
        if graph is not models[0].graph or any(map(subgraphs, graph)):
            return None
        nodes, results = list(graph), list(graph.outputs)
        branch = functools.partial(recomputed, g, nodes, results)
        is_small = g.op("Less", g.op("Size", graph.inputs[0]), 9000)
        return g.replace_values(dict(zip(results, if_else(g, is_small, branch, branch), strict=True)))

    timer, settings = FakeTimer(seconds), {"tune": 30, "shapes": {"t0": (8, 2, 32, 32)}}
    rules = [batch_in_pieces]
    assert (
        "early"
        in optimize(shrinking(4), rules=rules, timer=FakeTimer(seconds), **settings)[1]
        .tuning.decisions[0]
        .chosen
    )
    _, report = optimize(shrinking(4), rules=[*rules, note_the_model, guard], timer=timer, **settings)
    assert [each.rule for each in report.rewrites] == ["guard", "batch_in_pieces"]
    assert "early" not in report.tuning.decisions[0].chosen


def test_values_that_a_choice_has_renamed_are_proven_again():
    """Padded channels give most values new names, so the edge of the early layers has to be found anew."""

    def seconds(data, feed, is_region):
        stored = onnx.ModelProto.FromString(data).graph.initializer
        is_padded = any(tensor.dims[:2] in ([16, 32], [32, 16], [16, 16]) for tensor in stored)
        return 0.8 ** data.count(b"\x22\x04Loop") * (0.5 if is_padded else 1) / 1000

    blocks = (
        f"""d{i} = Conv<pads=[1,1,1,1], strides=[{2 - i // 4},{2 - i // 4}]>(t{i}, k)  e{i} = Conv(d{i}, up)
            h{i} = Tanh(e{i})  p{i} = Conv(h{i}, down)  t{i + 1} = Add(p{i}, d{i})"""
        for i in range(5)
    )
    text = f"(float[N,12,32,32] t0) => (float[N,32,2,2] y) {{ {'  '.join(blocks)}  y = Conv(t5, up) }}"
    shapes = {"k": (12, 12, 3, 3), "up": (32, 12, 1, 1), "down": (12, 32, 1, 1)}
    before = model(text, **{name: weights(*shape, scale=0.1) for name, shape in shapes.items()})
    settings = {"tune": 30, "shapes": {"t0": (8, 12, 32, 32)}, "only": ["schedule", "pad_channels"]}
    after, report = optimize(before, timer=FakeTimer(seconds), **settings)
    assert "pad_channels" in {each.rule for each in report.rewrites} and not report.rollbacks
    assert "early" in report.tuning.decisions[0].chosen
    assert sum(node.op_type == "Conv" for graph in graphs(after.graph) for node in graph.node) == 16
