"""Work is counted in function calls, which no other process on the machine can disturb."""

import cProfile
import pstats

import pytest

from tests.kit import model, rewrite


def chain(count):
    steps = (f"i{n} = Identity(v{n})  a{n} = Add(i{n}, k)  v{n + 1} = Tanh(a{n})" for n in range(count))
    return f"(float[N] v0) => (float[N] v{count}) {{ {' '.join(steps)} }}"


def branches(count):
    return " ".join(
        f"k{n} = Constant<value_float = {n}.5>()  a{n} = Add(x, k{n})  v{n} = Identity(a{n})"
        for n in range(count)
    )


def fan(count):
    parts = ", ".join(f"v{n}" for n in range(count))
    return f"(float[N] x) => (float[M] y) {{ {branches(count)} y = Concat<axis = 0>({parts}) }}"


def many_outputs(count):
    return f"(float[N] x) => ({', '.join(f'float[N] v{n}' for n in range(count))}) {{ {branches(count)} }}"


def calls(text):
    profile = cProfile.Profile()
    after = profile.runcall(rewrite, model(text, k=2.0))
    assert "Identity" not in after.ops
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("shape", [chain, fan, many_outputs])
def test_work_grows_in_proportion_to_the_graph(shape):
    calls(shape(2))
    assert calls(shape(200)) < 4.2 * calls(shape(50))


def test_a_chain_longer_than_the_recursion_limit_unsorted_and_then_dead():
    steps = [f"v{n + 1} = Sin(v{n})" for n in range(3000)]
    assert rewrite(model(f"(float v0) => (float y) {{ y = Cos(v0) {' '.join(reversed(steps))} }}")).ops == [
        "Cos"
    ]
