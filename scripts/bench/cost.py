"""Runs a tool, and measures its wall time and the peak memory of its whole process tree."""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path

from scripts.files import ROOT

SAMPLING_SECONDS = 0.1
LIMIT_SECONDS = 1800
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int
    exit_code: int


def run_tool(command: list[str], log: Path) -> Cost:
    """Measure from a fresh process: the kernel's peak covers all children so far, and starts at our size."""
    launcher = [sys.executable, "-m", __name__, str(log), *command]
    return Cost(*json.loads(subprocess.run(launcher, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout))


def _measure(command: list[str], log: Path) -> Cost:
    peak = 0
    finished = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not finished.wait(SAMPLING_SECONDS):
            tree = _resident_bytes(process.pid)
            peak = max(peak, sum(tree.values()))
            if time.perf_counter() - start > LIMIT_SECONDS:
                for pid in tree:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)

    with log.open("w") as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=subprocess.STDOUT)
        threading.Thread(target=watch, daemon=True).start()
        process.wait()
        seconds = time.perf_counter() - start
        finished.set()
    # Sampling can miss a brief spike. The kernel cannot, but it knows only the largest single process.
    largest = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * MAXRSS_UNIT
    return Cost(seconds, max(peak, largest), process.returncode)


def _resident_bytes(root: int) -> dict[int, int]:
    """Resident memory by process id, for `root` and its descendants. Zero where there is no /proc."""
    children, sizes = defaultdict(list), {}
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):  # it has exited meanwhile
            fields = (entry / "stat").read_text().rpartition(")")[2].split()
            parent, pages = int(fields[1]), int(fields[21])
            children[parent].append(int(entry.name))
            sizes[int(entry.name)] = pages * resource.getpagesize()
    tree = [root]
    for pid in tree:
        tree.extend(children[pid])
    return {pid: sizes.get(pid, 0) for pid in tree}


if __name__ == "__main__":
    print(json.dumps(astuple(_measure(sys.argv[2:], Path(sys.argv[1])))))
