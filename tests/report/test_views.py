"""The terminal, Markdown and JSON views, and the words that all views share."""

from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from onnxopt import Report
from onnxopt.graph.io.load import load
from onnxopt.graph.io.source import Source
from onnxopt.options import Options
from onnxopt.report import terminal, words
from onnxopt.report.compatibility import oldest_runtime
from onnxopt.report.data import Check, by_op
from onnxopt.report.document import json_schema
from onnxopt.report.hints import hints
from onnxopt.rewrite.journal import Finding
from onnxopt.runtime.profile import NodeTime
from onnxopt.text import printable
from tests.commands import network, strict_json
from tests.kit import model
from tests.report.reports import AWKWARD, full_report, timing


def screen(report, **how):
    console = Console(width=400, color_system=None)
    with console.capture() as captured:
        console.print(terminal.render(report, **how))
    return captured.get()


@pytest.mark.parametrize(
    ("changed", "verdict"),
    [
        ({}, "1.50x faster, same outputs"),
        ({"timing": timing(1.01)}, "no change in speed, same outputs"),
        ({"timing": timing(0.5)}, "0.50x the speed (slower), same outputs"),
        ({"exact": False}, "1.50x faster, outputs within the error budget"),
        ({"check": Check("by region", 0.0, regions_checked=3)}, "1.50x faster, checked by region"),
        ({"check": Check("by region", 0.0)}, "1.50x faster, not verified"),
        (
            {"check": Check.skipped(), "timing": None, "written": False},
            "not timed, not verified; nothing written",
        ),
    ],
)
def test_the_verdict_claims_only_what_was_shown(changed, verdict):
    report = full_report(**changed)
    assert words.verdict(report) == verdict
    assert all(verdict in view for view in (screen(report), report.to_markdown(), report.to_html()))


@pytest.mark.parametrize(
    ("precision", "speedup", "is_told"),
    [
        ("fp16", 1.0, True),
        ("fp16", 0.7, True),
        ("fp16", 1.5, False),
        ("fp16-weights", 1.0, True),
        ("fp32", 1.0, False),
    ],
)
def test_fp16_without_a_gain_is_told_plainly(precision, speedup, is_told):
    told = hints(load(Source(network())), Options(precision=precision), timing(speedup))
    assert any("size but no speed on this CPU" in hint for hint in told) == is_told


def test_the_summary_fits_a_screen_and_names_the_machine():
    lines = screen(full_report(count=500)).splitlines()
    assert len(lines) < 30 and any("Some CPU, 2 threads, ONNX Runtime 1.30.0" in line for line in lines)


def test_names_stay_text_on_a_terminal():
    text = screen(full_report(AWKWARD), verbose=True)
    assert "\x1b" not in text and "\n# i" not in text
    assert text.count("[bold]") == text.count("</script>") > 10


def test_names_stay_text_in_markdown():
    def structure(name):
        tokens = MarkdownIt("commonmark").enable("table").parse(full_report(name).to_markdown())
        inline = [child for token in tokens for child in token.children or ()]
        return (
            [token.type for token in tokens],
            {child.type for child in inline},
            [child.content for child in inline],
        )

    blocks, inline, texts = structure(AWKWARD)
    assert blocks == structure("plain")[0] == structure("1. listed")[0] and inline == {"text"}
    assert printable(AWKWARD).replace("@f", "@\u2060f").replace("#1", "#\u20601") in texts


def test_markdown_fits_a_comment_however_large_the_model():
    name = "<長" * 2000
    topics = [Finding(f"topic {index % 40}", name, name, is_headline=True) for index in range(1000)]
    text = full_report(name, 200, findings=topics).to_markdown()
    assert len(text.encode()) < 65_536 and "more tables" in text


def test_json_is_strict_and_follows_the_schema():
    odd = Finding(
        "t", "s", "text", {"nan": float("nan"), "numpy": np.float32(2), "array": np.array([np.inf, 1])}
    )
    report = strict_json(full_report(findings=[odd], check=Check("end to end", float("inf"))).to_json())
    assert report["findings"][0]["data"] == {"nan": None, "numpy": 2, "array": [None, 1]}
    jsonschema.validate(report, json_schema(Report))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(report | {"timing": {}}, json_schema(Report))


def test_a_branch_is_not_counted_twice():
    nodes = [NodeTime("a", "Conv", 1.0, []), NodeTime("b", "Conv", 2.0, []), NodeTime("c", "If", 3.5, [])]
    assert by_op(nodes) == {"Conv": 3.0}


@pytest.mark.parametrize(
    ("node", "parts", "release"),
    [
        ("Neg(x)", {}, "1.16"),
        ("Neg(x)", {"ir": 10}, "1.18"),
        ("Neg(x)", {"opset": 23}, "1.23"),
        ("Neg(x)", {"domains": {"ai.onnx.ml": 99}}, None),
        ("com.microsoft.UnfoldTensor<size=1>(x)", {"domains": {"com.microsoft": 1}}, "1.20"),
        ("com.microsoft.MatMulNBits<bits=8>(x, x, x)", {"domains": {"com.microsoft": 1}}, "1.22"),
        ('com.microsoft.FusedConv<activation="HardSwish">(x, x)', {"domains": {"com.microsoft": 1}}, "1.30"),
    ],
)
def test_oldest_runtime(node, parts, release):
    assert (
        oldest_runtime(load(Source(model(f"(float[2] x) => (float[2] y) {{ y = {node} }}", **parts))))
        == release
    )


def test_local_weights_are_left_out_of_the_tally():
    report = full_report()
    report.rewrites.append(replace(report.rewrites[0], rule="local_weights"))
    assert "local_weights" not in screen(report) and "local_weights" in screen(report, verbose=True)
