import numpy as np
import pytest

import onnxopt
from onnxopt.runtime.process import Session
from tests.commands import network
from tests.kit import model, weights


def chain(body, signature="(float[N,4] x) => (float[N,4] y)", **constants):
    return model(f"{signature} {{ {body} }}", **constants)


def test_an_optimized_model_is_the_same():
    result = onnxopt.verify(network(), onnxopt.optimize(network(), verify=False, tune=0).model)
    assert result and len({str(each.shapes) for each in result.check.inputs}) > 1


def test_a_reused_name_is_not_taken_for_the_fault():
    a = chain("s = Mul(x, two)  t = Neg(s)  u = Add(t, two)  y = Abs(u)", two=2.0)
    b = chain("s = Neg(x)  t = Mul(s, two)  u = Sub(t, two)  y = Abs(u)", two=2.0)
    result = onnxopt.verify(a, b)
    assert not result and result.outcome == "different"
    assert (result.divergence.value, result.divergence.op) == ("u", "Add")


@pytest.mark.parametrize(
    ("limits", "is_same"),
    [
        ({}, False),
        ({"rtol": 0.02}, True),
        ({"rtol": 0.005}, False),
        ({"atol": 1.0}, True),
        ({"max_error": 0.02}, True),
        ({"max_error": 0.005}, False),
    ],
)
def test_limits(limits, is_same):
    assert (
        bool(onnxopt.verify(chain("y = Mul(x, k)", k=1.0), chain("y = Mul(x, k)", k=1.01), **limits))
        == is_same
    )


@pytest.mark.parametrize("limits", [{"rtol": -1}, {"atol": float("nan")}, {"atol": 1, "max_error": 1}])
def test_bad_limits(limits):
    with pytest.raises(onnxopt.BadInput):
        onnxopt.verify(network(), network(), **limits)


@pytest.mark.parametrize(
    ("other", "problem"),
    [
        (chain("z = Neg(x)", "(float[N,4] x) => (float[N,4] z)"), "B has no output named 'y'"),
        (chain("y = Sub(z, x)", "(float[N,4] x, float[1] z) => (float[N,4] y)"), "A has no input named 'z'"),
        (chain("y = Neg(x)", "(float[1,4] x) => (float[1,4] y)"), "does not run"),
    ],
    ids=["output", "input", "frozen batch"],
)
def test_another_interface_is_different(other, problem):
    result = onnxopt.verify(chain("y = Neg(x)"), other)
    assert result.outcome == "different" and problem in result.problem


def test_frozen_weights_are_the_same_with_a_note():
    a = chain("y = Mul(x, w)", "(float[N,4] x, float[4] w) => (float[N,4] y)", w=weights(4))
    result = onnxopt.verify(a, chain("y = Mul(x, w)", w=weights(4)))
    assert result and "override 1 of the weights" in result.check.notes[0]


def test_what_cannot_be_decided_is_not_called_the_same():
    a, b = (chain("n = RandomNormalLike(x)  y = Mul(n, k)", k=np.float32(k)) for k in (1, 2))
    result = onnxopt.verify(a, b)
    assert result.outcome == "undecided" and not result and "random" in result.excuse


def test_a_reference_that_does_not_run_is_bad_input():
    custom = chain("y = mine.Op(x)", domains={"mine": 1})
    with pytest.raises(onnxopt.BadInput, match="--custom-ops"):
        onnxopt.verify(custom, custom)


def test_outputs_that_are_all_nan_decide_nothing():
    a, b = (chain(f"e = {op}(x)  n = Sub(low, e)  y = Sqrt(n)", low=-1.0) for op in ("Exp", "Abs"))
    assert onnxopt.verify(a, b).outcome == "undecided"


def test_noise_excuses_only_the_outputs_that_it_reaches():
    signature = "(float[N,4] x) => (float[N,4] y, float[N,4] z)"
    a, b = (chain(f"y = {op}(x)  z = RandomNormalLike(x)", signature) for op in ("Exp", "Abs"))
    assert onnxopt.verify(a, b).outcome == "different"


def test_no_near_tie_changes_a_rank():
    a, b = (
        chain(f"s = Sin(x)  y = ArgMax<axis=1, keepdims={keep}>(s)", f"(float[N,4] x) => (int64{dims} y)")
        for keep, dims in ((0, "[N]"), (1, "[N,1]"))
    )
    assert onnxopt.verify(a, b).outcome == "different"


def test_float16_mask_does_not_set_the_scale():
    mask, signature = np.array([0, 0, 0, -65504], np.float16), "(float16[N,4] x) => (float16[N,4] y)"
    a, b = (chain(f"s = {op}(x)  y = Add(s, mask)", signature, mask=mask) for op in ("Sin", "Cos"))
    assert onnxopt.verify(a, b).outcome == "different"


def test_a_small_fault_of_the_runtime_excuses_no_large_one(monkeypatch):
    def faulty(session, feed, *_, run=Session.run):
        given = session.source.model
        fault = 1.0 if b"Neg" in (given if isinstance(given, bytes) else given.read_bytes()) else 1e-3
        return {name: data + fault * session.optimized for name, data in run(session, feed).items()}

    monkeypatch.setattr(Session, "run", faulty)
    a, b = chain("y = Cos(x)"), chain("n = Neg(x)  y = Cos(n)")
    assert "changes the original too" in onnxopt.verify(a, a).check.notes[0]
    assert onnxopt.verify(a, b).outcome == "different"


@pytest.mark.parametrize(("fault", "outcome"), [(1.0, "different"), (0.0, "undecided")])
def test_floats_before_a_flip_decide_with_optimizations_on_too(monkeypatch, fault, outcome):
    def faulty(session, feed, *_, run=Session.run):
        outputs = run(session, feed)
        if session.optimized and b"Neg" in session.source.model:
            return {name: data + (1 if name == "y" else fault) for name, data in outputs.items()}
        return outputs

    monkeypatch.setattr(Session, "run", faulty)
    a, b = chain("c = Cos(x)  y = Round(c)"), chain("n = Neg(x)  c = Cos(n)  y = Round(c)")
    assert onnxopt.verify(a, b).outcome == outcome
