"""The manual's examples run, its links lead somewhere, and what it lists is what there is."""

import dataclasses
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from onnxopt import Report
from onnxopt.cli import main
from scripts.build_docs import generated
from tests.commands import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```$", text_of(page), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    """In order, in one folder. The Python blocks of a page share their names."""
    shutil.copytree(ROOT / "models", tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example"])
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    names = {"__name__": "__main__"}
    prelude = 'set -euo pipefail\nonnxopt() { python -P -m onnxopt "$@"; }\n'
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            continue
        done = subprocess.run(
            ["bash", "-c", prelude + code],
            capture_output=True,
            text=True,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
        )
        assert done.returncode == 0, f"{code}\n{done.stdout}{done.stderr}"


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", text_of(page), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_generated_files_are_current():
    stale = [path.name for path, text in generated().items() if text_of(path) != text]
    assert stale == [], "Run `make docs`."


def test_the_page_of_commands_has_every_flag_and_no_other():
    flags = {
        name
        for command in (main, *main.commands.values())
        for flag in command.params
        for name in (*flag.opts, *flag.secondary_opts)
    }
    assert set(re.findall(r"--[a-z][a-z0-9-]+", text_of("docs/commands.md"))) == {
        name for name in flags if name.startswith("--")
    }


def test_the_page_of_the_report_has_every_field():
    rows = re.findall(r"^\| (`.*?`) \|", text_of("docs/report.md").partition("## JSON")[2], re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(rows))) == {field.name for field in dataclasses.fields(Report)}
