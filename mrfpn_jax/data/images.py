"""Image files to RGB arrays."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from mrfpn_jax.data.records import Split
from mrfpn_jax.errors import UserError


def file_reader(files: Sequence[str]) -> Callable[[int], bytes]:
    return lambda position: Path(files[position]).read_bytes()


def stored_size(contents: bytes) -> tuple[int, int]:
    """Height and width from the header, before any EXIF rotation."""
    with Image.open(io.BytesIO(contents)) as image:
        return image.height, image.width


def load_image(split: Split, position: int) -> np.ndarray:
    """The picture that was labelled: upright, unless only its stored form has the labelled size."""
    encoded = np.frombuffer(split.read(position), np.uint8)
    height, width = split.sizes[position]
    for flags in (cv2.IMREAD_COLOR_RGB, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION):
        image = cv2.imdecode(encoded, flags) if encoded.size else None
        if image is None:
            raise UserError(f"{split.files[position]} is not a readable image. Replace it.")
        if image.shape[:2] == (height, width):
            return image
        found = f"{image.shape[1]}x{image.shape[0]}"
    raise UserError(
        f"{split.files[position]} is {found}, but its labels are for "
        f"{width}x{height}. Restore the original image, or scale the labels to this one."
    )
