"""Image files to RGB arrays."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image

from mrfpn_jax.console import progress
from mrfpn_jax.data.records import Split
from mrfpn_jax.errors import UserError

_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width


def file_reader(files: Sequence[str]) -> Callable[[int], bytes]:
    return lambda position: Path(files[position]).read_bytes()


def stored_size(contents: bytes) -> tuple[int, int]:
    """Height and width from the header, before any EXIF rotation."""
    with Image.open(io.BytesIO(contents)) as image:
        return image.height, image.width


def checked_sizes(files: Sequence[str], labelled: Sequence[tuple[int, int]]) -> np.ndarray:
    """[N, 2] heights and widths. Each file's header must agree with its labelled size.

    A labelled size of 0 is unknown, and gives way to the upright picture's.
    """

    def check(file: str, size: tuple[int, int]) -> tuple[int, int]:
        try:
            with Image.open(file) as image:
                stored = image.height, image.width
                if size == stored:
                    return size
                sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
        except Image.DecompressionBombError:
            raise UserError(f"{file} has over 178 million pixels. Cut it into tiles.") from None
        except OSError:
            raise _unreadable(file) from None
        upright = stored[::-1] if sideways else stored
        if min(size) > 0 and size != upright:
            raise _resized(file, upright, size)
        return upright

    pairs = progress(
        zip(files, labelled, strict=True), total=len(files), desc="Checking images", delay=2
    )
    return np.array([check(*pair) for pair in pairs], np.int32).reshape(-1, 2)


def load_image(split: Split, position: int) -> np.ndarray:
    """The picture that was labelled: upright, unless only its stored form has the labelled size."""
    encoded, size = np.frombuffer(split.read(position), np.uint8), tuple(split.sizes[position])
    for flags in (cv2.IMREAD_COLOR_RGB, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION):
        image = cv2.imdecode(encoded, flags) if encoded.size else None
        if image is None:
            raise _unreadable(split.files[position])
        if (found := image.shape[:2]) == size:
            return image
    raise _resized(split.files[position], found, size)


def _unreadable(file: str) -> UserError:
    return UserError(f"{file} is not a readable image. Replace it.")


def _resized(file: str, found: tuple[int, ...], labelled: tuple[int, ...]) -> UserError:
    return UserError(
        f"{file} is {found[1]}x{found[0]}, but its labels are for {labelled[1]}x{labelled[0]}. "
        "Restore the original image, or scale the labels to this one."
    )
