"""English sentences, through each model's own tokenizer."""

from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers

from scripts.corpus.inputs import Draw
from scripts.feeds import Feed
from scripts.manifest import models

SENTENCES = Path(__file__).with_name("sentences.txt").read_text().splitlines()
REPEATS = 3  # of the sentences, to fill the longest rows
TOKENS_IN_A_SENTENCE = 14
REAL_SHARE = 0.4


def sentences(draw: Draw) -> list[str]:
    """The draw's half of the sentences, shuffled."""
    return draw.random.permutation(draw.half(SENTENCES)).tolist()


@cache
def _tokenizer(name: str) -> tokenizers.Tokenizer:
    """The model's own tokenizer. One with seeded weights borrows MiniLM's."""
    model = models()[name if models()[name].files else "minilm"]
    if "vocab.txt" in model.files:
        return tokenizers.BertWordPieceTokenizer(str(model.downloaded("vocab.txt")))
    return tokenizers.Tokenizer.from_file(str(model.downloaded("tokenizer.json")))


def _encode(draw: Draw, length: int, text: str | None = None) -> list[int]:
    """At most `length` tokens of `text`, the special ones included. Without a text, exactly as many."""
    tokenizer = _tokenizer(draw.model.name)
    tokenizer.no_padding()
    tokenizer.enable_truncation(length)
    return tokenizer.encode(text or " ".join(sentences(draw) * REPEATS)).ids


def _padded(draw: Draw, rows: list[list[int]]) -> Feed:
    feed = {name: np.zeros(shape, np.int64) for name, shape in draw.shapes.items()}
    for row, ids in enumerate(rows):
        feed["input_ids"][row, : len(ids)] = ids
        feed["attention_mask"][row, : len(ids)] = 1
    return feed


def tokens(draw: Draw) -> Feed:
    """Passages that fill at least half of their row, padded on the right."""
    batch, length = draw.shape
    rows = [_encode(draw, int(draw.random.integers(length // 2, length + 1))) for _ in range(batch)]
    return _padded(draw, rows)


def mixed_lengths(draw: Draw) -> Feed:
    """Whole sentences, mostly few, padded to the longest row. A large batch has 35% to 45% real tokens."""
    batch, length = draw.shape
    mean_sentences = max(REAL_SHARE * length / TOKENS_IN_A_SENTENCE, 1)
    while True:
        counts = 1 + draw.random.negative_binomial(2, 2 / (1 + mean_sentences), batch - 1)
        rows = [_encode(draw, length, " ".join((sentences(draw) * REPEATS)[:count])) for count in counts]
        rows.insert(draw.random.integers(batch), _encode(draw, length))
        feed = _padded(draw, rows)
        if batch < 16 or length < 64 or abs(feed["attention_mask"].mean() - REAL_SHARE) < 0.05:
            return feed


@lru_cache(maxsize=2)
def _session(path: Path) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(path)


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

    session = _session(draw.model.path)
    slots = [value.name for value in session.get_inputs() if value.name not in draw.shapes]
    empty = dict.fromkeys(slots, np.zeros((batch, heads, 0, width), np.float32))
    _logits, *present = session.run(None, step(0, past, empty))
    return step(past, total, dict(zip(slots, present, strict=True)))


def translation_step(draw: Draw) -> Feed:
    """A step of T5's greedy translation of a passage, with the cache that it made of the steps before."""
    batch, heads, past, width = draw.shapes["past_key_values.*.decoder.*"]
    _, length = draw.shapes["encoder_attention_mask"]
    prompts = [" ".join(["translate English to German:", *sentences(draw)]) for _ in range(batch)]
    source = np.array([_encode(draw, length, prompt) for prompt in prompts])
    mask = np.ones_like(source)
    encoder, decoder = _session(draw.model.exported / "encoder_model.onnx"), _session(draw.model.path)
    (hidden,) = encoder.run(None, {"input_ids": source, "attention_mask": mask})

    slots = [value.name for value in decoder.get_inputs() if value.name.startswith("past_key_values")]
    feed = {
        "encoder_attention_mask": mask,
        "input_ids": np.zeros((batch, 1), np.int64),
        "encoder_hidden_states": hidden,
        **dict.fromkeys(slots, np.zeros((batch, heads, 0, width), np.float32)),
        "use_cache_branch": np.array([False]),
    }
    for step in range(past):
        logits, *present = decoder.run(None, feed)
        # The first step alone returns the source's keys and values.
        feed |= {
            slot: data for slot, data in zip(slots, present, strict=True) if not step or "decoder" in slot
        }
        feed |= {"input_ids": logits.argmax(-1), "use_cache_branch": np.array([True])}
    return feed
