"""RapidOCR reads pages of text, with a detector, a classifier of direction and a recognizer."""

import shutil
import textwrap
from collections.abc import Callable
from pathlib import Path

import numpy as np
import rapidocr_onnxruntime
from PIL import Image, ImageDraw, ImageFont

_SENTENCES_PER_PAGE = 10


def fetch(folder: Path) -> None:
    shutil.copytree(Path(rapidocr_onnxruntime.__file__).with_name("models"), folder)


def load(folder: Path, threads: int) -> Callable[[list[str]], list]:
    paths = {
        f"{part}_model_path": str(next(folder.glob(f"*_{part}_*.onnx"))) for part in ("det", "cls", "rec")
    }
    engine = rapidocr_onnxruntime.RapidOCR(**paths, intra_op_num_threads=threads)

    def read(sentences: list[str]) -> list:
        starts = range(0, len(sentences), _SENTENCES_PER_PAGE)
        pages = (_page(sentences[start : start + _SENTENCES_PER_PAGE]) for start in starts[:4])
        return [[text for _box, text, _score in engine(page)[0]] for page in pages]

    return read


def _page(sentences: list[str]) -> np.ndarray:
    page, text = Image.new("RGB", (960, 736), "white"), textwrap.fill(" ".join(sentences), 60)
    ImageDraw.Draw(page).multiline_text((30, 30), text, "black", ImageFont.load_default(28), spacing=18)
    return np.asarray(page)
