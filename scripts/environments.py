"""Virtual environments that keep the exporters and the peers out of the project's own."""

import subprocess
import sys
import threading
import venv
from pathlib import Path

from scripts.files import CACHE, ROOT

_INSTALLING = threading.Lock()


def requirements(environment: str) -> Path:
    return ROOT / "scripts" / "requirements" / f"{environment}.txt"


def python(environment: str) -> Path:
    """The environment's interpreter. Installs it on first use, and again when its requirements change."""
    folder = CACHE / "venvs" / environment
    interpreter = folder / "bin" / "python"
    wanted = requirements(environment)
    # A venv cannot be moved into place, so a stamp written last marks it as whole.
    stamp = folder / "installed.txt"
    if not stamp.exists() or stamp.read_text() != wanted.read_text():
        print(f"Installing the {environment} environment", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        # A requirements file lists everything that is needed, and leaves some declared dependencies out.
        subprocess.run(
            [interpreter, "-m", "pip", "install", "--quiet", "--no-deps", "-r", wanted], check=True
        )
        stamp.write_text(wanted.read_text())
    return interpreter


def module_command(environment: str | None, module: str, *arguments: object) -> list[str]:
    """The command that runs a module from the repository's root. None is the project's environment."""
    with _INSTALLING:
        interpreter = python(environment) if environment else sys.executable
    return [str(interpreter), "-m", module, *map(str, arguments)]
