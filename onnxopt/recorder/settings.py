"""What is to be recorded, and the way that reaches a child process."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

VARIABLE = "ONNXOPT_RECORD"
MOST_SAMPLES = 32
MOST_MEGABYTES = 512.0


class Settings(NamedTuple):
    folder: str
    # For each model.
    most_samples: int
    most_bytes: int
    # The file to which each process appends what it saw, for the summary.
    log: str

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """The variables under which a new Python process records too."""
        paths = [str(Path(__file__).with_name("site")), inherited.get("PYTHONPATH", "")]
        return {VARIABLE: json.dumps(self), "PYTHONPATH": os.pathsep.join(filter(None, paths))}

    def tell(self, event: str, detail: str = "") -> None:
        # A process may outlive the recording, and its log.
        with contextlib.suppress(OSError), Path(self.log).open("a", encoding="utf-8") as file:
            file.write(json.dumps([event, detail]) + "\n")
