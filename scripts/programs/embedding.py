"""fastembed turns passages of mixed length into vectors with MiniLM, in batches of 32."""

import random
import shutil
from collections.abc import Callable
from pathlib import Path

from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from huggingface_hub import snapshot_download

from scripts.manifest import models

_MODEL = "onnx/model.onnx"
_SOURCE = models()["minilm"].source


def fetch(folder: Path) -> None:
    files = [_MODEL, "*.json"]
    snapshot_download(_SOURCE["hub"], revision=_SOURCE["version"], allow_patterns=files, local_dir=folder)
    shutil.rmtree(folder / ".cache")


def load(folder: Path, threads: int) -> Callable[[list[str]], list]:
    name = _SOURCE["hub"]
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384, _MODEL)
    embedder = TextEmbedding(name, specific_model_path=str(folder), threads=threads)

    def embed(sentences: list[str]) -> list:
        draw = random.Random(0)
        passages = [" ".join(draw.sample(sentences, draw.randint(1, 8))) for _ in range(256)]
        return [vector.tolist() for vector in embedder.embed(passages, batch_size=32)]

    return embed
