"""Text for PaddleOCR's three models, prepared as RapidOCR does: BGR, in [-1, 1], zeros for padding."""

import textwrap

import numpy as np
import skimage.data
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from scripts.corpus.inputs import Draw
from scripts.corpus.inputs.images import photograph, planes
from scripts.corpus.inputs.text import sentences
from scripts.feeds import Feed


def pages(draw: Draw) -> Feed:
    """Rendered text on paper or over a photograph, below half of scikit-image's scanned page."""
    batch, _, height, width = draw.shape
    return draw.feed([planes(_page(draw, height, width))[::-1] for _ in range(batch)])


def lines(draw: Draw) -> Feed:
    return _lines(draw, angles=(0,))


def turned_lines(draw: Draw) -> Feed:
    """Upright and upside down in turn: the two classes of the direction classifier."""
    return _lines(draw, angles=(0, 180))


def _colours(draw: Draw) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Paper and ink."""
    return tuple(draw.random.integers(190, 256, 3).tolist()), tuple(draw.random.integers(0, 80, 3).tolist())


def _page(draw: Draw, height: int, width: int) -> Image.Image:
    paper, ink = _colours(draw)
    blank = Image.new("RGB", (width, height), paper)
    page = Image.blend(blank, photograph(draw, height, width), draw.random.choice([0.0, 0.3, 0.6]))

    (half,) = draw.half(np.array_split(skimage.data.page(), 2))
    scan_width = int(width * draw.random.uniform(0.7, 1))
    scan = Image.fromarray(half).resize((scan_width, scan_width * half.shape[0] // half.shape[1]))
    page.paste(scan)

    size = int(draw.random.integers(16, 36))
    text = textwrap.fill(" ".join(sentences(draw)[:5]), int(1.8 * width / size))
    font = ImageFont.load_default(size)
    ImageDraw.Draw(page).multiline_text((size, scan.height + size), text, ink, font, spacing=size // 2)
    return page


def _lines(draw: Draw, angles: tuple[int, ...]) -> Feed:
    batch, _, height, width = draw.shape
    rows = []
    for _ in range(batch):
        line = _line(draw, width / height).rotate(draw.next_of(angles))
        line = line.resize((min(width, round(line.width * height / line.height)), height))
        rows.append(np.pad(planes(line)[::-1], [(0, 0), (0, 0), (0, width - line.width)]))
    return draw.feed(rows)


def _line(draw: Draw, aspect: float) -> Image.Image:
    """As many words as fit a box of that aspect, slightly blurred as in a scan."""
    size = int(draw.random.integers(18, 40))
    font, height = ImageFont.load_default(size), int(1.3 * size)
    words = sentences(draw)[0].split()
    while len(words) > 1 and font.getlength(" ".join(words)) > aspect * height:
        words.pop()
    text = " ".join(words)
    paper, ink = _colours(draw)
    line = Image.new("RGB", (int(font.getlength(text)) + 6, height), paper)
    ImageDraw.Draw(line).text((3, height / 2), text, ink, font, anchor="lm")
    return line.filter(ImageFilter.GaussianBlur(draw.random.uniform(0, 0.8)))
