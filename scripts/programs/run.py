"""One step of one program, in that program's environment.

python -m scripts.programs.run PROGRAM fetch FOLDER
python -m scripts.programs.run PROGRAM work FOLDER THREADS HALF ANSWERS
"""

import importlib
import json
import sys
import time
from pathlib import Path
from types import ModuleType

from scripts.files import ROOT, whole

SENTENCES = (ROOT / "scripts/corpus/inputs/sentences.txt").read_text().splitlines()


def work(program: ModuleType, folder: Path, threads: str, half: str, answers: str) -> None:
    """Run the program on the even or the odd sentences, and write its answers and its seconds as JSON."""
    function = program.load(folder, int(threads))
    start = time.perf_counter()
    given = function(SENTENCES[int(half) :: 2])
    Path(answers).write_text(json.dumps({"seconds": time.perf_counter() - start, "answers": given}))


def main(name: str, step: str, folder: str, *rest: str) -> None:
    program = importlib.import_module(f"scripts.programs.{name}")
    if step == "fetch":
        with whole(Path(folder)) as draft:
            program.fetch(draft)
    else:
        work(program, Path(folder), *rest)


if __name__ == "__main__":
    main(*sys.argv[1:])
