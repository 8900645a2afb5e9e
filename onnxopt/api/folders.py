"""`onnxopt.optimize_folder`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxopt.api.arguments import Paths, options_of, paths_of, silently
from onnxopt.api.gate import GateFailed
from onnxopt.api.optimizing import check_gate, optimize
from onnxopt.errors import BadInput, OnnxoptError, unknown_name
from onnxopt.graph.io.folder import Folder
from onnxopt.graph.io.source import Source
from onnxopt.inputs.recorded import samples_of
from onnxopt.job import Progress
from onnxopt.options import GivenShapes, Options, StrPath
from onnxopt.recorder.identity import fingerprint
from onnxopt.report.document import Document
from onnxopt.report.files import check_report_path
from onnxopt.report.public import Report
from onnxopt.rules import catalog, select
from onnxopt.rules.loading import RuleSources, custom_rules


@dataclass(frozen=True)
class FolderEntry:
    # From the folder's root.
    path: str
    # None if the run ended before there was anything to report.
    report: Report | None
    # Why the model was not optimized, and what OUT holds in its place.
    error: str | None = None
    exit_code: int = 0


@dataclass(frozen=True, kw_only=True)
class FolderReport(Document):
    """True only if every model was optimized."""

    input: str
    output: str | None
    models: list[FolderEntry]
    # The other files, from the folder's root.
    copied: list[str]

    def __bool__(self) -> bool:
        return all(entry.error is None for entry in self.models)


def optimize_folder(
    folder: StrPath,
    output: StrPath | None = None,
    *,
    reports: Paths = (),
    profile: bool = False,
    min_speedup: float | None = None,
    dry_run: bool = False,
    custom_ops: Paths = (),
    rules: RuleSources = (),
    progress: Progress = silently,
    **keywords: Any,
) -> FolderReport:
    """Optimize each .onnx file under a folder into the same place under `output`, and copy the other files.

    The keywords are those of `optimize`. A model that fails raises nothing: its entry has the error.
    """
    options, report_files = options_of(keywords), paths_of(reports)
    # What is wrong for every model is reported once, before anything is written.
    check_gate(min_speedup, options)
    own_rules = custom_rules(rules)
    select([*own_rules, *catalog()], options.only, options.skip)
    for path in (
        each for each in (*options.samples, *paths_of(custom_ops)) if isinstance(each, str | os.PathLike)
    ):
        if not Path(path).exists():
            raise BadInput(f"Cannot read {path}: there is no such file or folder.")
    for path in report_files:
        check_report_path(path)
    tree = Folder(Path(folder), None if output is None or dry_run else Path(output))
    _check_input_names(tree, options)
    fingerprints = {model: _fingerprint(tree.root / model) for model in tree.models}
    keywords |= {"profile": profile, "min_speedup": min_speedup, "custom_ops": custom_ops, "rules": own_rules}
    entries = []
    for number, model in enumerate(tree.models, start=1):

        def tell(step: str, where: str = f"{model} ({number} of {len(tree.models)})") -> None:
            progress(f"{where}: {step}")

        try:
            own = _own_keywords(tree.root / model, options, fingerprints[model], list(fingerprints.values()))
            own["reports"] = [_own_file(path, model) for path in report_files]
            own["plan"] = options.plan and _own_file(Path(options.plan), model)
            destination = tree.place_for(model)
            result = optimize(
                tree.root / model, destination, dry_run=destination is None, progress=tell, **keywords | own
            )
            entries.append(FolderEntry(model.as_posix(), result.report))
        except Exception as error:  # Not even a bug of ours should cost the user the other models.
            entries.append(_failure(tree, model, error))
    progress("Copying the other files")
    copied = [path.as_posix() for path in tree.copy_other_files()]
    return FolderReport(
        input=str(folder), output=None if output is None else str(output), models=entries, copied=copied
    )


def _fingerprint(model: Path) -> str:
    with contextlib.suppress(OSError):  # Loading the model will name the cause.
        return fingerprint(model)
    return ""


def _own_keywords(model: Path, options: Options, own: str, fingerprints: Sequence[str]) -> dict[str, Any]:
    """The samples and the shapes that are for one model."""
    samples = [
        samples_of(Path(each), model.stem, own, fingerprints) if isinstance(each, str | os.PathLike) else each
        for each in options.samples
    ]
    inputs = set(_input_names(model)) if options.shapes or options.fix_shapes else set()

    def own_part(shapes: GivenShapes) -> GivenShapes:
        return {name: shape for name, shape in shapes.items() if name in inputs}

    return {
        "samples": [each for each in samples if each is not None],
        "shapes": own_part(options.shapes),
        "fix_shapes": own_part(options.fix_shapes),
    }


def _own_file(path: Path, model: Path) -> Path:
    """For report.json and onnx/encoder.onnx, report.onnx.encoder.json."""
    return path.with_name(".".join((path.stem, *model.with_suffix("").parts)) + path.suffix)


def _input_names(model: Path) -> Iterator[str]:
    with contextlib.suppress(BadInput):
        yield from (info.name for info in Source(model).contents.proto.graph.input)


def _check_input_names(tree: Folder, options: Options) -> None:
    if given := [*options.shapes, *options.fix_shapes]:
        known = dict.fromkeys(name for model in tree.models for name in _input_names(tree.root / model))
        for name in given:
            if name not in known:
                raise unknown_name("input", name, known)


def _failure(tree: Folder, model: Path, error: Exception) -> FolderEntry:
    known = error if isinstance(error, OnnxoptError) else OnnxoptError(f"The run failed with {error!r}.")
    return FolderEntry(
        model.as_posix(),
        error.report if isinstance(error, GateFailed) else None,
        f"{known} {tree.keep_original(model)}".strip(),
        known.exit_code,
    )
