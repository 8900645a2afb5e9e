"""KIND MODEL: the further inputs that the int8 and int4 benchmarks need. Runs in the data environment.

The long text is the language reference that comes with Python, whose topics are split into two halves.
"""

import pkgutil
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import tokenizers

from scripts.corpus.inputs import Draw
from scripts.feeds import load_feed
from scripts.files import whole
from scripts.manifest import Model, models

UNTOUCHED_SAMPLES = 16
# No other set uses these seeds, so no choice in onnxopt was made with these inputs in view. If they ever
# guide one, take new seeds, and delete the folders that these made.
FIRST_UNTOUCHED_SEED = 5000
PREFILLS, PREFILL_TOKENS = 12, 256


def untouched(model: Model, folder: Path) -> None:
    """Inputs from the held-out half of the source material."""
    make = pkgutil.resolve_name(f"{__package__}.{model.inputs}")
    for index in range(UNTOUCHED_SAMPLES):
        draw = Draw(model, model.shapes, heldout=True, seed=FIRST_UNTOUCHED_SEED + index)
        np.savez(folder / f"{index}.npz", **make(draw))


def text(model: Model, folder: Path) -> None:
    """The tokens of the half of the text that calibrates nothing."""
    np.savez(folder / "tokens.npz", ids=_tokens(model, heldout=True))


def prefills(model: Model, folder: Path) -> None:
    """A decoder's first calls, with an empty cache, on passages from all over the other half."""
    ids, step = _tokens(model, heldout=False), load_feed(model.sample)
    cache = {name: data[:, :, :0] for name, data in step.items() if name.startswith("past_key_values")}
    for index, start in enumerate(np.linspace(0, len(ids) - PREFILL_TOKENS, PREFILLS).astype(int)):
        passage = ids[None, start : start + PREFILL_TOKENS]
        rest = {"attention_mask": np.ones_like(passage), "position_ids": np.arange(PREFILL_TOKENS)[None]}
        np.savez(folder / f"{index}.npz", input_ids=passage, **rest, **cache)


def _tokens(model: Model, *, heldout: bool) -> np.ndarray:
    # Some topics repeat others whole, so the halves are made of the distinct paragraphs, in runs of 20.
    paragraphs = dict.fromkeys(
        " ".join(each.split()) for name in sorted(topics) for each in topics[name].split("\n\n")
    )
    half = [each for index, each in enumerate(paragraphs) if index // 20 % 2 == heldout]
    tokenizer = tokenizers.Tokenizer.from_file(str(model.downloaded("tokenizer.json")))
    return np.array(tokenizer.encode("\n\n".join(half)).ids, np.int64)


if __name__ == "__main__":
    kind, name, path = sys.argv[1:]
    with whole(Path(path)) as draft:
        draft.mkdir(exist_ok=True)
        globals()[kind](models()[name], draft)
