import os
import subprocess
import sys
from importlib.metadata import version

import pytest
from click.shell_completion import ShellComplete

from onnxopt.cli import main
from onnxopt.rules import catalog
from tests.commands import ROOT, command, network, saved, strict_json
from tests.kit import weights


@pytest.fixture
def other():
    return saved(network(v=weights(3, 3, 1, 1) * 1.05), "other.onnx")


def test_verify_exits_with_1_and_names_the_value(other):
    result = command("verify", "in.onnx", other, exit_code=1)
    assert "d, from the Conv node d" in result.stdout and "differs from" in result.stderr


def test_bench_shows_each_model_and_its_profile(other):
    lines = command(
        "bench", "in.onnx", other, "--seconds=0.01", "--threads=1", "--profile"
    ).stdout.splitlines()
    assert [line.split()[0] for line in lines[:3]] == ["model", "in.onnx", "other.onnx"]
    assert {"in.onnx by op", "other.onnx by node"} <= set(lines)


def test_diff_shows_a_changed_weight(other):
    assert "off by 0.05 (relative L2)" in command("diff", "in.onnx", other).stdout
    assert strict_json(command("diff", "in.onnx", "in.onnx", "--json").stdout)["same"]


def test_inspect_shows_the_interface_and_the_outlook():
    screen = command("inspect", "in.onnx").stdout
    assert "x: float[N,2,6,6]" in screen and "1 fold_batchnorm" in screen


@pytest.mark.parametrize(
    "arguments",
    ["verify in.onnx no.onnx", "bench in.onnx no.onnx", "diff no.onnx in.onnx", "inspect no.onnx"],
)
def test_a_missing_model_is_bad_input(arguments):
    assert "no.onnx" in command(*arguments.split(), exit_code=2).stderr


def test_rules_lists_the_catalog():
    names = [rule.name for rule in catalog()]
    assert [line.split()[1] for line in command("rules").stdout.splitlines()[1:]] == names
    assert [rule["name"] for rule in strict_json(command("rules", "--json").stdout)] == names


def test_version_names_the_runtime():
    assert f"onnxruntime {version('onnxruntime')}" in command("--version").stdout


def test_no_color_turns_escape_codes_off():
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": None}
    assert "\x1b[" in command("diff", "in.onnx", "in.onnx", env=terminal).stdout
    assert "\x1b[" not in command("diff", "in.onnx", "in.onnx", env=terminal | {"NO_COLOR": "1"}).stdout


def test_completion_offers_flags_and_rules():
    def offers(*words):
        return [
            item.value
            for item in ShellComplete(main, {}, "onnxopt", "").get_completions(list(words[:-1]), words[-1])
        ]

    assert offers("optimize", "--min") == ["--min-speedup"]
    assert "fold_batchnorm" in offers("optimize", "--skip", "fold_b")


def test_help_imports_nothing_that_is_slow():
    arguments = [sys.executable, "-X", "importtime", "-m", "onnxopt", "optimize", "--help"]
    result = subprocess.run(
        arguments, capture_output=True, text=True, check=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--min-speedup" in result.stdout and "click" in imported
    assert not imported & {"numpy", "onnx", "onnx_ir", "onnxruntime", "rich", "jinja2", "importlib.metadata"}
