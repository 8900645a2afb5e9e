"""models/corpus.toml as objects. Every environment imports this, so it uses the standard library only."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from scripts.files import CACHE, ROOT

CORPUS = CACHE / "corpus"
CORE_GROUPS = ("convolutional", "transformer", "control-flow")

Shapes = dict[str, list[int]]


@dataclass(frozen=True)
class Model:
    """One entry of the manifest, whose header describes the fields."""

    name: str
    group: str
    inputs: str
    shapes: Shapes
    other_shapes: Shapes
    licence: str | None = None
    source: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    export: str | None = None

    @property
    def downloads(self) -> Path:
        return CACHE / "downloads" / self.name

    @property
    def path(self) -> Path:
        return CORPUS / f"{self.name}.onnx"

    @property
    def sample(self) -> Path:
        return CORPUS / f"{self.name}.npz"

    @property
    def other_sample(self) -> Path:
        return CORPUS / f"{self.name}.other.npz"

    @property
    def calibration(self) -> Path:
        return CORPUS / f"{self.name}.calibration"

    @property
    def heldout(self) -> Path:
        return CORPUS / f"{self.name}.heldout"

    @property
    def has_inputs(self) -> bool:
        return all(path.exists() for path in (self.sample, self.other_sample, self.calibration, self.heldout))

    def downloaded(self, suffix: str) -> Path:
        """The one downloaded file whose name ends in `suffix`."""
        (name,) = (name for name in self.files if name.endswith(suffix))
        return self.downloads / name


@cache
def models() -> dict[str, Model]:
    entries = tomllib.loads((ROOT / "models" / "corpus.toml").read_text())
    return {name: Model(name, **entry) for name, entry in entries.items()}


def select(words: Sequence[str]) -> list[Model]:
    """The models that `words` name, in the manifest's order: a model, a group, "core" or "all"."""

    def labels(model: Model) -> set[str]:
        return {model.name, model.group, "all"} | ({"core"} if model.group in CORE_GROUPS else set())

    known = set().union(*map(labels, models().values()))
    if unknown := set(words) - known:
        raise ValueError(f"unknown: {', '.join(sorted(unknown))}. Choose from: {', '.join(sorted(known))}")
    return [model for model in models().values() if labels(model) & set(words)]
