"""Values inside If, Loop and Scan, on each visit."""

import numpy as np
import pytest

from onnxopt.check.trace import Trace
from onnxopt.check.visits import visits
from onnxopt.graph.io.load import load
from onnxopt.graph.io.source import Source
from onnxopt.runtime.exposing import expose
from tests.kit import RUNTIME, model, run


def seen(text, name, **feed):
    loaded = load(Source(proto := model(text, one=1.0, ten=10.0)))
    value, arrays = loaded.value(name), {key: np.asarray(data) for key, data in feed.items()}
    found = [each.data([value])[0].tolist() for each in visits(Trace(RUNTIME, loaded, arrays), value.graph)]
    # The whole model, with the value brought out, must give that of the last visit.
    proto.graph.output.add(name=expose(proto, [name])[name])
    assert run(proto, arrays)[-1].tolist() == (found[-1] if found else [])
    return found


@pytest.mark.parametrize(("flag", "wanted"), [(True, [-3.0]), (False, [])])
def test_a_branch_is_visited_only_if_it_is_taken(flag, wanted):
    text = """(bool c, float x) => (float y) { a = Add(x, one)
        y = If(c) <then_branch = t () => (float n) { n = Neg(a) },
                   else_branch = e () => (float p) { p = Abs(a) }> }"""
    assert seen(text, "n", c=flag, x=np.float32(2)) == wanted


@pytest.mark.parametrize(("trips", "wanted"), [(0, []), (2, [3.0, 9.0]), (9, [3.0, 9.0, 27.0])])
def test_a_loop_carries_its_state_and_ends_by_its_count_or_its_condition(trips, wanted):
    text = """(int64 n, bool c, float x) => (float y) { f = Add(x, one)
        y = Loop(n, c, one) <body = b (int64 i, bool go, float s) => (bool more, float next) {
            next = Mul(s, f)  more = Less(next, ten) }> }"""
    assert seen(text, "next", n=trips, c=True, x=np.float32(2)) == wanted


def test_a_scan_follows_its_axis_and_direction():
    text = """(float[1,3] x) => (float y) {
        y = Scan(one, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
            body = b (float s, float[1] r) => (float next) { t = ReduceSum<keepdims=0>(r)  next = Add(s, t) }> }"""
    assert seen(text, "next", x=np.float32([[1, 2, 4]])) == [5.0, 7.0, 8.0]
