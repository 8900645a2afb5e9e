"""Optimum translates sentences with T5, token by token, through an encoder and a merged decoder."""

import shutil
from collections.abc import Callable
from pathlib import Path

import onnxruntime
from optimum.onnxruntime import ORTModelForSeq2SeqLM
from transformers import AutoTokenizer

from scripts.manifest import models


def fetch(folder: Path) -> None:
    unmerged = shutil.ignore_patterns("decoder_model.onnx", "decoder_with_past_model.onnx")
    shutil.copytree(models()["t5dec"].exported, folder, ignore=unmerged)


def load(folder: Path, threads: int) -> Callable[[list[str]], list]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    model = ORTModelForSeq2SeqLM.from_pretrained(folder, session_options=options)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def translate(sentence: str) -> str:
        prompt = tokenizer(f"translate English to German: {sentence}", return_tensors="pt")
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=40)[0], skip_special_tokens=True)

    return lambda sentences: [translate(sentence) for sentence in sentences[:12]]
