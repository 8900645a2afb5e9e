from pathlib import Path

import numpy as np
import pytest

from tests.commands import command, strict_json

QUICK = "[tool.onnxopt]\nno-verify = true\ntune = 0\ndry_run = true\njson = true\n"


def rules_applied(*flags):
    return {each["rule"] for each in strict_json(command("optimize", *flags).stdout)["rewrites"]}


def test_the_file_gives_defaults_and_a_flag_replaces_them():
    Path("pyproject.toml").write_text(QUICK + 'only = "fold_batchnorm"')
    assert rules_applied("in.onnx") == {"fold_batchnorm"}
    assert rules_applied("in.onnx", "--only=cleanup") == set()
    assert "From pyproject.toml: no-verify, tune" in command("optimize", "in.onnx").stderr
    assert "Give OUT" in command("optimize", "in.onnx", "--no-config", exit_code=2).stderr


def test_the_nearest_file_counts_and_its_paths_start_at_it(folder, monkeypatch):
    Path("pyproject.toml").write_text("\ufeff" + QUICK + 'report = ["r.md"]', encoding="utf-8")
    Path("below").mkdir()
    monkeypatch.chdir("below")
    command("optimize", "../in.onnx")
    assert (folder / "r.md").exists()


def test_other_commands_get_the_shared_keys_and_their_own_table():
    np.save("x.npy", np.ones((7, 2, 6, 6)))
    Path("other.toml").write_text(
        '[tool.onnxopt]\nsample = "x.npy"\nmax-error = 0.5\nthreads = 1\n[tool.onnxopt.verify]\njson = true'
    )
    inputs = strict_json(command("verify", "in.onnx", "in.onnx", "--config=other.toml").stdout)["check"][
        "inputs"
    ]
    assert inputs[0] == {"shapes": {"x": [7, 2, 6, 6]}, "generated": False}
    assert len(inputs) > 1  # With max-error, the sample alone would have been run.


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("min-speedip = 2", "Did you mean 'min-speedup'?"),
        ('dry-run = "no"', "takes true or false"),
        ("threads = [1, 2]", "takes what --threads does"),
        ("threads = 1.5", "not a valid integer"),
        ("threads = ", "--no-config"),
    ],
)
def test_a_bad_file_is_bad_usage(text, message):
    Path("pyproject.toml").write_text(f"[tool.onnxopt]\n{text}")
    assert message in command("optimize", "in.onnx", "out.onnx", exit_code=2).stderr


def test_a_file_of_other_tools_is_ignored_unless_it_is_named():
    Path("pyproject.toml").write_text("[broken")
    assert command("diff", "in.onnx", "in.onnx").stderr == ""
    assert (
        "no [tool.onnxopt]"
        in command("diff", "in.onnx", "in.onnx", "--config=pyproject.toml", exit_code=2).stderr
    )


@pytest.mark.parametrize(
    "setting", ['custom-ops = "ops.so"', 'metric = "mine:error"', 'report = "../r.md"', 'report = "link.md"']
)
def test_a_found_file_loads_no_code_and_writes_nowhere_else(folder, monkeypatch, setting):
    Path("clone").mkdir()
    monkeypatch.chdir("clone")
    Path("link.md").symlink_to("../r.md")
    Path("pyproject.toml").write_text(QUICK + setting)
    assert "pass --config pyproject.toml" in command("optimize", "../in.onnx", exit_code=2).stderr
    assert not (folder / "r.md").exists()


def test_a_named_file_is_trusted_and_a_flag_replaces_what_is_not(folder, monkeypatch):
    Path("clone").mkdir()
    monkeypatch.chdir("clone")
    Path("pyproject.toml").write_text(QUICK + 'report = "../r.md"')
    command("optimize", "../in.onnx", "--report=mine.md")
    assert not (folder / "r.md").exists()
    command("optimize", "../in.onnx", "--config=pyproject.toml")
    assert (folder / "r.md").exists()
