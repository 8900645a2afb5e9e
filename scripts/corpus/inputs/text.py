"""English sentences, through each model's own tokenizer."""

from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers

from scripts.corpus.inputs import Draw
from scripts.feeds import Feed

SENTENCES = Path(__file__).with_name("sentences.txt").read_text().splitlines()


def sentences(draw: Draw) -> list[str]:
    """The draw's half of the sentences, shuffled."""
    return draw.random.permutation(draw.half(SENTENCES)).tolist()


def _encode(draw: Draw, length: int) -> list[int]:
    """`length` tokens, the special ones included."""
    if "vocab.txt" in draw.model.files:
        tokenizer = tokenizers.BertWordPieceTokenizer(str(draw.model.downloaded("vocab.txt")))
    else:
        tokenizer = tokenizers.Tokenizer.from_file(str(draw.model.downloaded("tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.enable_truncation(length)
    return tokenizer.encode(" ".join(sentences(draw))).ids


def tokens(draw: Draw) -> Feed:
    """Passages that fill at least half of their row, padded on the right."""
    batch, length = draw.shape
    feed = {name: np.zeros(shape, np.int64) for name, shape in draw.shapes.items()}
    for row in range(batch):
        ids = _encode(draw, int(draw.random.integers(length // 2, length + 1)))
        feed["input_ids"][row, : len(ids)] = ids
        feed["attention_mask"][row, : len(ids)] = 1
    return feed


def decoding_step(draw: Draw) -> Feed:
    """The next tokens of a passage, with the cache that the model itself makes of those before."""
    batch, heads, past, width = draw.shapes["past_key_values.*"]
    _, total = draw.shapes["attention_mask"]
    ids = np.array([_encode(draw, total) for _ in range(batch)])
    mask = np.ones_like(ids)
    mask[1:, : past // 4] = 0  # batched decoding pads on the left
    positions = np.maximum(mask.cumsum(axis=1) - 1, 0)

    def step(start: int, stop: int, cache: Feed) -> Feed:
        window = {"input_ids": ids[:, start:stop], "position_ids": positions[:, start:stop]}
        return window | {"attention_mask": mask[:, :stop]} | cache

    session = onnxruntime.InferenceSession(draw.model.path)
    slots = [value.name for value in session.get_inputs() if value.name not in draw.shapes]
    empty = dict.fromkeys(slots, np.zeros((batch, heads, 0, width), np.float32))
    _logits, *present = session.run(None, step(0, past, empty))
    return step(past, total, dict(zip(slots, present, strict=True)))
