import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.commands import ROOT, network, saved
from tests.kit import model

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


def run_step(folder, **inputs):
    """The action's last step, with the environment that GitHub would give it."""
    step = ACTION["runs"]["steps"][-1]
    values = {f"inputs.{name}": inputs.get(name.replace("-", "_"), "") for name in ACTION["inputs"]}
    values["steps.install.outputs.python"] = sys.executable
    env = {name: values[expression.strip("${ }")] for name, expression in step["env"].items()}
    files = {"GITHUB_OUTPUT": folder / "outputs", "GITHUB_STEP_SUMMARY": folder / "summary"}
    for file in files.values():
        file.touch()
    env |= {"GITHUB_ACTION_PATH": ROOT, "PYTHONPATH": ROOT, "RUNNER_TEMP": folder, **files}
    status = subprocess.call(["bash", "-eo", "pipefail", "-c", step["run"]], cwd=folder, env=os.environ | env)
    outputs, summary = (file.read_text(encoding="utf-8") for file in files.values())
    return status, dict(line.split("=", 1) for line in outputs.splitlines()), summary


def test_the_step_writes_the_model_the_summary_and_its_outputs(tmp_path):
    saved(network(), tmp_path / "my $model.onnx")
    np.save(tmp_path / "a sample.npy", np.ones((1, 2, 6, 6)))
    status, outputs, summary = run_step(
        tmp_path,
        model="my $model.onnx",
        output="out.onnx",
        sample="a sample.npy\n",
        args="--tune 0 --keep 'r'",
    )
    assert status == 0 and (tmp_path / "out.onnx").exists()
    assert "same outputs" in summary and "1 real" in summary
    assert outputs.keys() == ACTION["outputs"].keys() and float(outputs["speedup"]) > 0
    assert Path(outputs["reports"], "report.html").exists()


def test_a_failed_gate_fails_the_step_and_still_reports(tmp_path):
    untimeable = model("(float[2] x) => (float[2] y) { y = mine.Op(x) }", domains={"mine": 1})
    saved(untimeable, tmp_path / "in.onnx")
    status, outputs, summary = run_step(tmp_path, model="in.onnx", min_speedup="1", args="--tune 0")
    assert status == 1 and "FAILED" in summary and "reports" in outputs


def test_bad_input_fails_the_step(tmp_path):
    status, outputs, summary = run_step(tmp_path, model="in.onnx", args="--no-such-flag")
    assert (status, outputs) == (2, {}) and "exit code 2" in summary


@pytest.mark.skipif(shutil.which("actionlint") is None, reason="there is no actionlint on PATH")
def test_the_action_and_the_documented_workflow_pass_actionlint(tmp_path):
    workflows = tmp_path / ".github/workflows"
    workflows.mkdir(parents=True)
    (tmp_path / ".git").mkdir()
    shutil.copy(ROOT / "action.yml", tmp_path)
    documented = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.DOTALL)[1]
    (workflows / "documented.yml").write_text(documented.replace("OWNER/onnxopt@COMMIT", "./"))
    # It reads steps only in a workflow, so the action's own are put into one.
    call = {"workflow_call": {"inputs": {name: {"type": "string"} for name in ACTION["inputs"]}}}
    job = {
        "runs-on": "ubuntu-latest",
        "steps": ACTION["runs"]["steps"],
        "outputs": {name: each["value"] for name, each in ACTION["outputs"].items()},
    }
    (workflows / "steps.yml").write_text(yaml.safe_dump({"on": call, "jobs": {"steps": job}}))
    done = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
