import dataclasses
import inspect
import os
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.cli import main
from onnxopt.options import Options
from tests.commands import ROOT, command, network, strict_json
from tests.kit import assert_same, feed_for, run

QUICK = ("--no-verify", "--tune", 0)


def ops(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_a_run_writes_the_model_the_summary_and_the_reports():
    reports = ["--report=r.json", "--report=r.MD", "--report=r.html"]
    result = command(
        "optimize",
        "in.onnx",
        "out.onnx",
        "--shape=x:2,2,6,6",
        "--threads=1",
        "--tune=0",
        "--min-speedup=0.01",
        *reports,
    )
    feed = feed_for(network(), {"N": 4})
    assert_same(run(network(), feed), run(onnx.load("out.onnx"), feed))
    assert result.stdout.startswith("out.onnx: ") and "same outputs" in result.stdout
    assert result.stderr == "" and "\x1b" not in result.stdout and " \n" not in result.stdout
    report = strict_json(Path("r.json").read_text())
    jsonschema.validate(report, strict_json((ROOT / "onnxopt/report/schema.json").read_text()))
    assert report["written"] and report["gate"]["passed"] and report["check"]["method"] == "end to end"
    assert report["after"]["bytes"] == Path("out.onnx").stat().st_size
    assert report["timing"]["shapes"] == {"x": [2, 2, 6, 6]} and report["environment"]["threads"] == 1
    assert "Conv" in report["profile"]["before"] and report["memory"]["after_mb"] > 0
    assert sum(report["profile"]["after"].values()) == pytest.approx(report["timing"]["after_ms"]["median"])
    assert all("fold_batchnorm" in Path(name).read_text() for name in ("r.json", "r.MD", "r.html"))


def test_a_failed_gate_writes_the_report_and_leaves_out_alone():
    Path("out.onnx").write_bytes(b"earlier")
    result = command(
        "optimize", "in.onnx", "out.onnx", "--tune=0", "--min-speedup=1000", "--report=r.json", exit_code=1
    )
    assert "falls short of --min-speedup 1000" in result.stderr and "nothing written" in result.stdout
    assert Path("out.onnx").read_bytes() == b"earlier"
    report = strict_json(Path("r.json").read_text())
    assert not report["written"] and not report["gate"]["passed"]


@pytest.mark.parametrize("output", [(), ("out.onnx",)])
def test_a_dry_run_writes_no_model(folder, output):
    report = strict_json(command("optimize", "in.onnx", *output, "--dry-run", "--json", *QUICK).stdout)
    assert report["after"]["nodes"] < report["before"]["nodes"] and not report["written"]
    assert [path.name for path in folder.iterdir()] == ["in.onnx"]


def test_no_verify_says_so():
    summary = command("optimize", "in.onnx", "out.onnx", *QUICK).stdout
    assert "not timed, not verified" in summary and "same outputs" not in summary


def test_quiet_prints_nothing_and_verbose_logs_to_stderr():
    assert command("optimize", "in.onnx", "out.onnx", "-q", *QUICK).output == ""
    loud = command("optimize", "in.onnx", "out.onnx", "-v", *QUICK)
    assert "Rewriting" in loud.stderr and "Op counts that changed" in loud.stdout


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--target=portable"], ["Conv", "Relu", "Conv", "Abs"]),
        (["--only=fusion"], ["Conv", "Relu", "Conv", "Abs"]),
        (["--only=fusion", "--skip=fold_batchnorm"], ["Conv", "BatchNormalization", "Relu", "Conv", "Abs"]),
        (["--only=fusion", "--keep=c"], ["Conv", "BatchNormalization", "Relu", "Conv", "Abs"]),
    ],
)
def test_flags_reach_the_engine_and_out_may_be_in(flags, expected):
    command("optimize", "in.onnx", "in.onnx", *flags, *QUICK)
    assert ops("in.onnx") == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.onnx", "Give OUT"),
        ("missing.onnx out.onnx", "missing.onnx"),
        ("in.onnx nowhere/out.onnx", "nowhere"),
        ("in.onnx out.onnx --skip fold_batchnrom", "Did you mean 'fold_batchnorm'?"),
        ("in.onnx out.onnx --shape x", "NAME:1,3,224,224"),
        ("in.onnx out.onnx --shape x:1,2", "the model takes [any, 2, 6, 6]"),
        ("in.onnx out.onnx --threads 0", "at least 1"),
        ("in.onnx out.onnx --target gpu", "portable"),
        ("in.onnx out.onnx --min-speedup nan", "a ratio above 0"),
        ("in.onnx out.onnx --min-speedup 1.1 --no-verify", "Leave one of them out"),
        ("in.onnx out.onnx --report r.txt", ".json, .md, .html"),
        ("in.onnx out.onnx --report nowhere/r.md", "nowhere"),
        ("in.onnx out.onnx --report link.json", "would overwrite IN"),
        ("in.onnx out.json --report ./out.json", "would overwrite OUT"),
        ("in.onnx out.onnx --sample s.json --report s.json", "would overwrite a sample"),
        ("in.onnx s.npz --sample s.npz", "would overwrite a sample"),
        ("in.onnx out.onnx --custom-ops missing.so", "no op library at missing.so"),
        ("in.onnx out.onnx --custom-ops s.npz", "Cannot load --custom-ops"),
    ],
)
def test_bad_input_gets_one_message_and_changes_no_file(folder, arguments, message):
    np.savez("s.npz", x=np.ones((1, 2, 6, 6)))
    os.link("s.npz", "s.json")
    Path("link.json").symlink_to("in.onnx")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = command("optimize", *arguments.split(), exit_code=2)
    assert message in result.stderr and result.stderr.count("Error:") == 1 and result.stdout == ""
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("error", "exit_code", "message"),
    [
        (KeyboardInterrupt(), 130, "Interrupted"),
        (OSError(28, "No space left on device"), 2, "No space left"),
        (KeyError("x"), 1, "A bug in onnxopt: KeyError('x')"),
    ],
)
def test_nothing_ends_in_a_traceback(monkeypatch, error, exit_code, message):
    def broken(*_, **__):
        raise error

    monkeypatch.setattr("onnxopt.api.optimizing.optimize", broken)
    assert message in command("optimize", "in.onnx", "out.onnx", exit_code=exit_code).stderr


def test_every_option_has_a_flag_and_every_flag_a_keyword():
    keywords = {field.name for field in dataclasses.fields(Options)} | set(
        inspect.signature(onnxopt.optimize).parameters
    )
    flags = {flag.name for flag in main.commands["optimize"].params if flag.expose_value}
    assert keywords - flags == {"model", "output", "options", "profile", "progress"}
    assert flags - keywords == {"source", "destination", "as_json", "quiet", "verbose"}


def test_each_of_several_shapes_is_in_every_view():
    shapes = ("--shape=x:1,2,6,6", "--shape=x:8,2,6,6")
    reports = ("--report=r.json", "--report=r.md", "--report=r.html")
    result = command("optimize", "in.onnx", "out.onnx", *shapes, "--threads=1", "--tune=0", *reports)
    workload = strict_json(Path("r.json").read_text())["workload"]
    assert [(each["timing"]["shapes"]["x"][0], each["share"]) for each in workload] == [(8, 0.5), (1, 0.5)]
    for view in (result.stdout, Path("r.md").read_text(), Path("r.html").read_text()):
        assert "size 2" in view and "x:8,2,6,6" in view and "x:1,2,6,6" in view


def test_shapes_of_several_inputs_pair_up():
    options = Options(shapes={"a": [(1,), (2,)], "b": [(3,), (4,)], "c": (5,), "scalar": ()})
    assert options.sizes[1] == {"a": (2,), "b": (4,), "c": (5,), "scalar": ()}
    with pytest.raises(onnxopt.BadInput, match="gives 2 shapes for 'a' and 3 for another input"):
        _ = Options(shapes={"a": [(1,), (2,)], "b": [(3,), (4,), (5,)]}).sizes
