"""Synthesized notes."""

import numpy as np

from scripts.corpus.inputs import Draw
from scripts.feeds import Feed

RATE = 22_050
PITCHES = range(40, 88)  # MIDI numbers, E2 to D#6


def notes(draw: Draw) -> Feed:
    batch, samples, _ = draw.shape
    return draw.feed([_phrase(draw, samples)[:, None] for _ in range(batch)])


def _phrase(draw: Draw, samples: int) -> np.ndarray:
    """Overlapping plucked notes: a sharp attack, and harmonics that fade the faster the higher they are."""
    audio = draw.random.normal(0, 1e-3, samples)
    harmonics = np.arange(1, 9)[:, None]
    for pitch in draw.random.choice(draw.half(PITCHES), draw.random.integers(4, 10)):
        onset = draw.random.integers(samples * 7 // 8)
        time = np.arange(samples - onset) / RATE
        partials = np.sin(2 * np.pi * 440 * 2 ** ((pitch - 69) / 12) * harmonics * time)
        envelopes = np.minimum(time / 0.005, 1) * np.exp(-draw.random.uniform(1, 4) * harmonics**0.5 * time)
        audio[onset:] += (partials * envelopes / harmonics ** draw.random.uniform(1, 2)).sum(axis=0)
    return audio * draw.random.uniform(0.3, 0.9) / np.abs(audio).max()
