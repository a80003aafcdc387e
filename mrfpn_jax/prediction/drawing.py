"""Boxes, masks and captions on a picture."""

import colorsys
import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mrfpn_jax.console import printable
from mrfpn_jax.data.masks import Rle, extent, to_pixels

Colour = tuple[int, ...]
_MASK_OPACITY = 110
# Pillow's own font has little beyond ASCII.
_WIDE_FONTS = ("NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "DejaVuSans.ttf")


def class_colour(label: int) -> Colour:
    """Steps of the golden ratio keep neighbours' hues far apart."""
    return tuple(round(255 * v) for v in colorsys.hsv_to_rgb(0.15 + label * 0.618 % 1, 0.7, 1))


def drawn(
    pixels: np.ndarray,
    boxes: np.ndarray,
    labels: np.ndarray,
    captions: Sequence[str],
    masks: Sequence[Rle] | None = None,
) -> Image.Image:
    """The first detection lies on top."""
    image = Image.fromarray(pixels)
    pen, side = ImageDraw.Draw(image), max(image.size)
    line, text_size = max(round(side / 400), 1), max(round(side / 55), 9)
    colours, order = list(map(class_colour, labels.tolist())), range(len(boxes))[::-1]
    for n, mask in reversed(list(enumerate(masks or ()))):
        left, top, width, height = map(int, extent(mask))
        window = to_pixels(mask)[top : top + height, left : left + width]
        if window.size:
            image.paste(colours[n], (left, top), Image.fromarray(window * _MASK_OPACITY))
    for n in order:
        x0, y0, x1, y1 = boxes[n].round().astype(int).tolist()
        pen.rectangle((x0, y0, max(x1 - 1, x0), max(y1 - 1, y0)), None, colours[n], line)
    for n in order:
        text, (x0, y0) = _lettering(captions[n], text_size), boxes[n, :2].round().astype(int)
        left, top = max(min(x0, image.width - text.width), 0), max(y0 - text.height, 0)
        image.paste(colours[n], (left, top, left + text.width, top + text.height))
        image.paste((0, 0, 0), (left, top), text)
    return image


@functools.lru_cache(1024)
def _lettering(text: str, size: int) -> Image.Image:
    font = _font(size, (text := printable(text)).isascii())
    image = Image.new("L", (round(font.getlength(text)) + 4, round(1.25 * size)))
    ImageDraw.Draw(image).text((2, image.height / 2), text, 255, font, "lm")
    return image


@functools.lru_cache(32)
def _font(size: int, is_ascii: bool) -> Any:
    for name in () if is_ascii else _WIDE_FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
