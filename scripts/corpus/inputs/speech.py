"""Speech, spoken by the corpus's own piper voice, and the phonemes that piper takes."""

from functools import cache

import numpy as np
import onnxruntime
import piper
import scipy.signal
import transformers

from scripts.corpus.inputs import Draw
from scripts.corpus.inputs.text import SENTENCES, sentences
from scripts.feeds import Feed
from scripts.manifest import models

RATE = 16_000
MEL_HOP = 256


@cache
def _voice() -> piper.PiperVoice:
    return piper.PiperVoice.load(models()["piper"].downloaded(".onnx"))


@cache
def _say(sentence: str, rate: int) -> np.ndarray:
    # With its noise off, the voice says a sentence the same way every time.
    chunks = _voice().synthesize(sentence, piper.SynthesisConfig(noise_scale=0, noise_w_scale=0))
    audio = np.concatenate([chunk.audio_float_array for chunk in chunks])
    return scipy.signal.resample_poly(audio, rate, _voice().config.sample_rate)


def _recording(draw: Draw, samples: int, rate: int = RATE) -> np.ndarray:
    """Sentences with pauses between them, at a random level, over a little hiss."""
    audio = np.zeros(0)
    for sentence in sentences(draw):
        if len(audio) >= samples:
            break
        audio = np.concatenate([audio, _say(sentence, rate), np.zeros(draw.random.integers(rate // 2))])
    hiss = draw.random.normal(0, 10 ** draw.random.uniform(-3.5, -2), samples)
    return (audio[:samples] * draw.random.uniform(0.2, 0.9) + hiss).astype(np.float32)


def phonemes(draw: Draw) -> Feed:
    batch, length = draw.shape
    rows = []
    for _ in range(batch):
        sentence = draw.next_of(draw.half(SENTENCES))
        said = _voice().phonemize(sentence)[0]
        while 2 * len(said) < length:  # a padding id follows each phoneme
            said += _voice().phonemize(draw.next_of(draw.half(SENTENCES)))[0]
        *ids, end = _voice().phonemes_to_ids(said)
        rows.append([*ids[: length - 1], end])
    return {
        "input": np.array(rows, np.int64),
        "input_lengths": np.full(batch, length, np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


def waveform(draw: Draw) -> Feed:
    batch, *channels, samples = draw.shape
    return draw.feed([_recording(draw, samples).reshape(*channels, samples) for _ in range(batch)])


def whisper_features(draw: Draw) -> Feed:
    """Whisper pads every clip to 30 seconds."""
    clips = [_recording(draw, RATE * int(draw.random.integers(8, 31))) for _ in range(draw.shape[0])]
    return draw.feed(transformers.WhisperFeatureExtractor()(clips, sampling_rate=RATE).input_features)


def vocoder_features(draw: Draw) -> Feed:
    """Frames of a log-mel spectrogram. A few of its bands also stand for a time series."""
    batch, frames, bands = draw.shape
    clips = [_recording(draw, max(2 * RATE, frames * MEL_HOP)) for _ in range(batch)]
    features = transformers.SpeechT5FeatureExtractor()(audio_target=clips, sampling_rate=RATE).input_values
    return draw.feed([spectrogram[:frames, :bands] for spectrogram in features])


def stream_chunk(draw: Draw) -> Feed:
    """A chunk from the middle of a stream, with the state that silero has reached by then."""
    batch, width = draw.shape
    hop = width * 8 // 9  # the other ninth repeats the end of the chunk before
    rate = RATE * hop // 512
    last = hop * int(draw.random.integers(5, 100))
    audio = np.stack([_recording(draw, last + width, rate) for _ in range(batch)])
    session = onnxruntime.InferenceSession(draw.model.path)
    feed = {"state": np.zeros(draw.shapes["state"], np.float32), "sr": np.array(rate, np.int64)}
    for start in range(0, last, hop):
        _, feed["state"] = session.run(None, {"input": audio[:, start : start + width], **feed})
    return {"input": audio[:, last : last + width], **feed}
