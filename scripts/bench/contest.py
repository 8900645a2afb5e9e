"""One model in one suite: the tools' results, and a trial of them that is stored once it is measured."""

import json
import pickle
import subprocess
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from scripts.bench import results
from scripts.bench.contenders import ORIGINAL, Contender, Task, Unchanged
from scripts.bench.counting import count_nodes, file_bytes
from scripts.bench.rows import Contest, Row
from scripts.bench.suite import Suite
from scripts.bench.trial import Outcome, Trial
from scripts.environments import module_command
from scripts.files import ROOT, digest, whole
from scripts.manifest import Model
from scripts.sizes import resized


@dataclass(frozen=True)
class Settings:
    """What the command line chose."""

    threads: int
    timed_threads: int
    flags: tuple[str, ...]
    seconds: float
    longest_run: float

    def task(self, model: Model, suite: Suite) -> Task:
        return Task(model, self.threads, suite.tuned_for, self.flags)


def contest(
    model: Model, suite: Suite, settings: Settings, *, may_measure: bool, anew: bool
) -> Contest | None:
    """The contest of the stored results. None if one is missing, or if its trial is and may not be run."""
    task = settings.task(model, suite)
    made = {tool.name: results.stored(tool, task) for tool in suite.tools}
    if None in made.values():
        return None
    failures = {name: result.failure for name, result in made.items() if result.failure}
    standing = [each for each in (ORIGINAL, *suite.contenders) if each.name not in failures]
    trial = _trial(standing, task, suite, settings)

    versions = [model.path.stat().st_mtime_ns, *(result.made_at for result in made.values())]
    record = results.BENCH / model.name / "trials" / f"{_key(trial, versions)}.json"
    if anew or not record.exists():
        if not may_measure:
            return None
        outcomes = {name: asdict(outcome) for name, outcome in _outcomes(trial).items()}
        with whole(record) as draft:
            size = {"nodes": count_nodes(model.path), "file_bytes": file_bytes(model.path)}
            draft.write_text(json.dumps({"outcomes": outcomes, **size}))
    data = json.loads(record.read_text())
    outcomes = {name: Outcome(**fields) for name, fields in data["outcomes"].items()}
    outcomes |= {name: Outcome(failure) for name, failure in failures.items()}
    rows = [Row(each, outcomes[each.name], made.get(each.name)) for each in (ORIGINAL, *suite.contenders)]
    return Contest(model, suite.tuned_for, data["nodes"], data["file_bytes"], rows)


def _trial(contenders: list[Contender], task: Task, suite: Suite, settings: Settings) -> Trial:
    model = task.model

    def path(contender: Contender) -> Path:
        return model.path if isinstance(contender, Unchanged) else results.path_of(contender, task)

    def samples(sizes: tuple[str, ...]) -> dict[str, Path]:
        return {size: inputs.sample for size in sizes if (inputs := resized(model, size))}

    checked = sorted(model.heldout.glob("*.npz")) if suite.heldout else [resized(model, task.size).sample]
    return Trial(
        {each.name: (path(each), each.runtime) for each in contenders},
        settings.timed_threads,
        suite.metric,
        {task.size: checked, "other": [model.other_sample]} if suite.is_checked else {},
        _without_repeats(list(map(samples, suite.timed))),
        settings.seconds,
        settings.longest_run,
    )


def _without_repeats(timed: list[dict[str, Path]]) -> list[dict[str, Path]]:
    """Leave out a size that is the model's own under another name."""
    return [sizes for index, sizes in enumerate(timed) if {*sizes.values()} - _paths(timed[:index])]


def _paths(timed: list[dict[str, Path]]) -> set[Path]:
    return {path for sizes in timed for path in sizes.values()}


def _key(trial: Trial, versions: list[float]) -> str:
    """What a stored trial depends on. One that was timed for longer or shorter will do."""
    entrants = {name: (path.parent.name, runtime) for name, (path, runtime) in trial.entrants.items()}
    inputs = [[path.name for path in paths] for paths in trial.checked.values()], list(map(list, trial.timed))
    return digest(entrants, versions, inputs, trial.threads, trial.metric.__name__, trial.longest_run)


def _outcomes(trial: Trial) -> dict[str, Outcome]:
    """Run a trial. After a crash, find the models that cause it, and run it without them."""
    if not isinstance(outcomes := _attempt(trial), str):
        return outcomes
    original, *others = trial.entrants

    def among(*names: str) -> Trial:
        return replace(trial, entrants={name: trial.entrants[name] for name in (original, *names)})

    alone = {name: _attempt(replace(among(name), seconds=trial.seconds / 100)) for name in others}
    crashed = {name: Outcome(cause) for name, cause in alone.items() if isinstance(cause, str)}
    rest = _attempt(among(*(name for name in others if name not in crashed)))
    if isinstance(rest, str):
        raise Unmeasurable(rest)
    return rest | crashed


class Unmeasurable(Exception):
    """Not even the original could be measured."""


def _attempt(trial: Trial) -> dict[str, Outcome] | str:
    """The outcomes, or what ended the process."""
    needs_openvino = any(runtime != "onnxruntime" for _, runtime in trial.entrants.values())
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "outcomes")
        command = module_command("openvino" if needs_openvino else None, "scripts.bench.trial", answer)
        done = subprocess.run(command, cwd=ROOT, input=pickle.dumps(trial), capture_output=True, check=False)
        if answer.exists():
            return pickle.loads(answer.read_bytes())
    last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"the process ended with code {done.returncode}. {last_line}"
