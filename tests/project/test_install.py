import json
import os
import shutil
import subprocess
import sys

from tests.commands import ROOT, network, saved


def test_an_install_from_git_runs_outside_the_checkout(tmp_path):
    """pip builds the wheel and installs it, so a file that git or the wheel leaves out is missed here."""
    clone, site = tmp_path / "clone", tmp_path / "site"
    shutil.copytree(ROOT / "onnxopt", clone / "onnxopt")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-verify", "-m", "Everything"]):
        subprocess.run([*git, *arguments], cwd=clone, check=True)
    offline = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--no-cache-dir"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", site, f"git+{clone.as_uri()}"],
        check=True,
    )
    shutil.rmtree(clone)

    saved(network(), tmp_path / "in.onnx")
    flags = ["--no-verify", "--tune=0", "--report=r.html", "--report=r.json"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run(
        [site / "bin/onnxopt", "optimize", "in.onnx", "out.onnx", *flags],
        cwd=tmp_path,
        env=environment,
        check=True,
    )
    where = subprocess.check_output(
        [sys.executable, "-c", "import onnxopt; print(onnxopt.__file__)"],
        cwd=tmp_path,
        env=environment,
        text=True,
    )
    assert where.startswith(str(site))
    assert "fold_batchnorm" in (tmp_path / "r.html").read_text(encoding="utf-8")
    schema = json.loads((site / "onnxopt/report/schema.json").read_text())
    assert list(schema["$defs"]["Report"]["properties"]) == list(
        json.loads((tmp_path / "r.json").read_text())
    )
    assert (site / "onnxopt/py.typed").exists()
