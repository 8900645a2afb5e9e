"""Which candidates are expected to gain, given their neighbours."""

from types import SimpleNamespace

import pytest

from onnxopt.search.choices.candidates import Measurement
from onnxopt.search.choices.selection import BOLD, LIKELY, promising
from onnxopt.search.plan import ORIGINAL


class Layer:
    """Stands for a candidate of 1 ms whose result has a million bytes."""

    result_bytes = 1e6

    def __init__(self, rule, before, milliseconds, **measured):
        self.site, self.nodes, self._before = SimpleNamespace(rule=rule), [object()], before
        self.measurement = Measurement({ORIGINAL: 1.0, "new": milliseconds}, "new", **measured)

    def neighbours(self):
        return set(self._before.nodes) if self._before else set()


def kept_of(times, assumptions=LIKELY, *, spreads=False, **measured):
    rule, chain = SimpleNamespace(spreads=spreads), []
    for milliseconds in times:
        chain.append(Layer(rule, chain[-1] if chain else None, milliseconds, **measured))
    return [chain.index(each) for each in promising(chain, assumptions)]


@pytest.mark.parametrize(
    ("times", "kept"),
    [
        ([1.1], []),
        # Each is worth its place beside the other, but the two do not pay for the ends.
        ([1.15, 1.15], []),
        ([1.15] * 4, [0, 1, 2, 3]),
        ([0.9, 1.4, 0.9], [0, 1, 2]),
        ([0.9, 1.7, 0.9], [0, 2]),
    ],
)
def test_neighbours_that_leave_the_blocked_layout_share_their_reorders(times, kept):
    assert kept_of(times, reorder_cost=3e-7) == kept


def test_only_tiled_convolutions_are_expected_to_gain_from_a_chain():
    assert kept_of([1.3] * 3, BOLD, spreads=True) == [0, 1, 2]
    assert kept_of([1.3] * 3, BOLD) == []


def test_weights_that_must_come_from_memory_cost_time():
    assert (kept_of([0.9]), kept_of([0.9], cold_bytes=10**7)) == ([0], [])
