import pytest

import onnxopt
from tests.commands import network, strict_json
from tests.kit import model


def test_each_model_is_timed_on_an_input_that_it_takes():
    other = model("(float[3] z) => (float[3] y) { y = Neg(z) }")
    result = onnxopt.bench(
        network(), other, shapes={"x": (4, 2, 6, 6)}, threads=1, seconds=0.01, profile=True
    )
    first, second = result.models
    assert (first.shapes, second.shapes) == ({"x": (4, 2, 6, 6)}, {"z": (3,)})
    assert first.speedup.median == 1 and result.rounds >= 7
    assert list(second.ops) == ["Neg"] and [node.name for node in second.nodes] == ["y"]
    assert strict_json(result.to_json())["models"][1]["load_ms"] == second.load_ms


@pytest.mark.parametrize(("count", "seconds"), [(0, 1), (1, 0), (1, float("inf"))])
def test_bad_arguments(count, seconds):
    with pytest.raises(onnxopt.BadInput):
        onnxopt.bench(*[network()] * count, seconds=seconds)
