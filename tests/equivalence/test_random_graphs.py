import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

from tests.equivalence.graphs import FAMILIES, grown
from tests.equivalence.properties import EFFORT, accepted, assert_equivalent, is_valid
from tests.kit import feed_for


@pytest.mark.parametrize("target", ["portable", "ort-cpu"])
@pytest.mark.parametrize("family", FAMILIES)
@settings(
    max_examples=25 * EFFORT,
    derandomize=True,
    database=None,
    deadline=None,
    # Each step of shrinking runs the optimizer, and the graphs are small to begin with.
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_random_graph_keeps_its_results(family, target, data):
    proto, sizes = data.draw(grown(family))
    assume(is_valid(proto))
    trials = accepted(proto, [feed_for(proto, size, seed) for seed, size in enumerate(sizes)])
    assume(trials)
    assert_equivalent(proto, trials, target=target)
