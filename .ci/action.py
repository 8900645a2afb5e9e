"""The work of action.yml: runs `onnxopt optimize`, and hands its report to GitHub."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path


def given(name: str) -> str:
    return os.environ.get(f"INPUT_{name}", "").strip()


def append(variable: str, text: str) -> None:
    with Path(os.environ[variable]).open("a", encoding="utf-8") as file:
        file.write(text + "\n")


def main() -> int:
    folder = Path(tempfile.mkdtemp(prefix="onnxopt-reports-", dir=os.environ["RUNNER_TEMP"]))
    flags = [f"--report={folder / f'report.{form}'}" for form in ("json", "md", "html")]
    flags += [f"--sample={line.strip()}" for line in given("SAMPLE").splitlines() if line.strip()]
    flags += [f"--min-speedup={given('MIN_SPEEDUP')}"] if given("MIN_SPEEDUP") else []
    try:
        flags += shlex.split(given("ARGS"))
    except ValueError as error:
        print(f"Error: the input `args` cannot be split into flags: {error}.", file=sys.stderr)
        return 2
    files = (
        ["--", given("MODEL"), given("OUTPUT")] if given("OUTPUT") else ["--dry-run", "--", given("MODEL")]
    )
    status = subprocess.call([sys.executable, "-P", "-m", "onnxopt", "optimize", *flags, *files])
    if not (folder / "report.md").exists():
        append(
            "GITHUB_STEP_SUMMARY", f"### onnxopt failed with exit code {status}\n\nThe log has the cause.\n"
        )
        return status
    timing = json.loads((folder / "report.json").read_bytes())["timing"]
    speedup = f"{timing['speedup']['median']:.3f}" if timing else ""
    append("GITHUB_STEP_SUMMARY", (folder / "report.md").read_text(encoding="utf-8"))
    append("GITHUB_OUTPUT", f"speedup={speedup}\nreports={folder}")
    return status


if __name__ == "__main__":
    sys.exit(main())
