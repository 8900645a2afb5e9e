"""The manifests in models/ as objects. Every environment imports this, so it needs only Python."""

import hashlib
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from scripts.files import CACHE, ROOT

CORPUS = CACHE / "corpus"
CORE_GROUPS = ("convolutional", "transformer", "control-flow")
ZOO_HALVES = ("working", "unseen")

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
    arguments: dict[str, Any] = field(default_factory=dict)
    dynamo: bool = False
    task: str | None = None
    fixed_length: bool = False

    @property
    def downloads(self) -> Path:
        return CACHE / "downloads" / self.name

    @property
    def path(self) -> Path:
        return CORPUS / f"{self.name}.onnx"

    @property
    def exported(self) -> Path:
        """The whole folder that Optimum wrote, from which its runtime can generate text."""
        return CORPUS / f"{self.name}.exported"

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

    @property
    def is_downloaded(self) -> bool:
        return all((self.downloads / name).exists() for name in self.files)

    @property
    def is_built(self) -> bool:
        return self.path.exists() and self.has_inputs

    def downloaded(self, suffix: str) -> Path:
        """The one downloaded file whose name ends in `suffix`."""
        (name,) = (name for name in self.files if name.endswith(suffix))
        return self.downloads / name


@cache
def models() -> dict[str, Model]:
    corpus, zoo = (
        tomllib.loads((ROOT / "models" / name).read_text()) for name in ("corpus.toml", "zoo.toml")
    )
    entries = corpus | {name: entry | {"group": zoo_half(name)} for name, entry in zoo.items()}
    return {name: Model(name, **entry) for name, entry in entries.items()}


def zoo_half(name: str) -> str:
    """The half of the zoo that a model is in. A hash decides, so that nobody does."""
    return ZOO_HALVES[hashlib.sha256(name.encode()).digest()[0] % 2]


def select(words: Sequence[str]) -> list[Model]:
    """The models that `words` name, in order: a model, a group, "core", "corpus", "zoo" or "all"."""

    def labels(model: Model) -> set[str]:
        core = {"core"} if model.group in CORE_GROUPS else set()
        return {model.name, model.group, *core, "zoo" if model.group in ZOO_HALVES else "corpus", "all"}

    known = set().union(*map(labels, models().values()))
    if unknown := set(words) - known:
        raise ValueError(f"unknown: {', '.join(sorted(unknown))}. Choose from: {', '.join(sorted(known))}")
    return [model for model in models().values() if labels(model) & set(words)]
