import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.custom import op, rule
from tests.commands import network
from tests.kit import model

CUSTOM = model(
    "(float[N,4] x) => (float[N,4] y) { i = Identity(x)  n, p = ai.onnx.contrib.NegPos(i)  y = Sub(p, n) }",
    domains={"ai.onnx.contrib": 1},
)


def test_a_proto_is_left_as_it_is_and_the_result_unpacks():
    given, steps = network(), []
    optimized, report = onnxopt.optimize(given, verify=False, target="portable", progress=steps.append)
    assert given == network() and "Rewriting" in steps
    assert len(optimized.graph.node) == report.after.nodes == 4
    assert (report.input, report.output, report.written) == (None, None, False)


def test_a_written_model_is_read_back(tmp_path):
    result = onnxopt.optimize(
        network(), tmp_path / "out.onnx", verify=False, tune=0, reports=tmp_path / "r.json"
    )
    assert result.model == onnx.load(tmp_path / "out.onnx")
    assert (tmp_path / "r.json").read_text() == result.report.to_json()


@pytest.mark.parametrize(
    ("given", "keywords", "message"),
    [
        (b"bytes", {}, "a path or an onnx.ModelProto"),
        (network(), {"sample": "x.npz"}, "Did you mean 'samples'"),
        (network(), {"samples": [np.ones(3)]}, "a dict of arrays by input name"),
    ],
    ids=["model", "keyword", "sample"],
)
def test_bad_arguments(given, keywords, message):
    with pytest.raises(onnxopt.BadInput, match=message):
        onnxopt.optimize(given, **keywords)


def test_every_export_exists():
    assert all(getattr(onnxopt, name).__name__ == name for name in onnxopt.__all__)


def test_an_op_library_lets_a_model_be_checked_and_timed():
    extensions = pytest.importorskip("onnxruntime_extensions", reason="it supplies the library of custom ops")
    report = onnxopt.optimize(CUSTOM, tune=0, custom_ops=extensions.get_library_path()).report
    assert report.check.method == "end to end" and report.timing is not None


def test_a_model_that_cannot_be_timed_fails_the_gate():
    with pytest.raises(onnxopt.GateFailed, match="--custom-ops") as failure:
        onnxopt.optimize(CUSTOM, tune=0, min_speedup=0.01)
    assert failure.value.report.check.method == "by region"


def test_a_rule_without_an_end_is_dropped_and_the_others_still_run():
    @rule(op("Sin", "x"))
    def sine_again(g, x):
        return g.replace(g.op("Sin", g.op("Neg", g.op("Neg", x))))

    @rule(op("Abs", op("Neg", "x")))
    def abs_of_negation(g, x):
        return g.replace(g.op("Abs", x))

    proto = model("(float[2] x) => (float[2] y) { s = Sin(x)  n = Neg(s)  y = Abs(n) }")
    report = onnxopt.optimize(proto, rules=[sine_again, abs_of_negation], tune=0).report
    assert [fault.rule for fault in report.faults] == ["sine_again"]
    assert [rewrite.rule for rewrite in report.rewrites] == ["abs_of_negation"]


def test_conversions_are_among_the_rewrites():
    proto = model("(float[2] x) => (float[2] y) { y = Sin(x) }")
    report = onnxopt.optimize(proto, io_precision="fp16", tune=0).report
    assert "io_precision" in {rewrite.rule for rewrite in report.rewrites}
