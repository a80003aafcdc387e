"""Placing a picture and its boxes on a canvas of fixed size."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from mrfpn_jax.data.canvases import Canvas

# Less than this of a box, in pixels of the canvas, is not an object any more.
_MIN_SIDE = 0.01


class Placement(NamedTuple):
    """Mirror if `flip`, resize to `size`, then put pixel `offset` at the canvas's top left."""

    size: tuple[int, int]
    offset: tuple[int, int] = (0, 0)
    flip: bool = False

    def mapping(self, picture: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The scale and shift that take a point (x, y) of the picture to the canvas."""
        scale = np.divide(self.size, picture)[::-1] * (-1 if self.flip else 1, 1)
        return scale, np.subtract((self.flip * self.size[1], 0), self.offset[::-1])


def fit(picture: tuple[int, ...], canvas: tuple[int, int], zoom: float = 1.0) -> Placement:
    """The largest size that shows the whole picture undistorted, times `zoom`."""
    scale = zoom * min(canvas[0] / picture[0], canvas[1] / picture[1])
    return Placement((max(round(picture[0] * scale), 1), max(round(picture[1] * scale), 1)))


@dataclass(frozen=True)
class Augmentation:
    """EfficientDet's flip, scale jitter and crop."""

    scale_range: tuple[float, float]
    flip: bool = True

    def draw(
        self, picture: tuple[int, ...], canvas: Canvas, random: np.random.Generator
    ) -> Placement:
        size = fit(picture, canvas.frame, random.uniform(*self.scale_range)).size
        top, left = random.integers(np.maximum(np.subtract(size, canvas.shape), 0) + 1).tolist()
        return Placement(size, (top, left), self.flip and random.random() < 0.5)


def place_image(
    image: np.ndarray, placement: Placement, canvas: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """The canvas, and the height and width of the picture on it."""
    (height, width), (top, left) = placement.size, placement.offset
    # Bilinear sampling skips pixels once it shrinks by more than half.
    method = cv2.INTER_AREA if 2 * width < image.shape[1] else cv2.INTER_LINEAR
    image = cv2.resize(image, (width, height), interpolation=method)
    # Cropped first and mirrored straight onto the canvas, so that each pixel is copied once.
    columns = min(width - left, canvas[1])
    left = width - left - columns if placement.flip else left
    image = image[top : top + canvas[0], left : left + columns]
    placed = np.zeros((*canvas, *image.shape[2:]), np.uint8)
    if placement.flip:
        cv2.flip(image, 1, placed[: len(image), :columns])
    else:
        placed[: len(image), :columns] = image
    return placed, np.array(image.shape[:2], np.int32)


def place_boxes(
    boxes: np.ndarray, picture: tuple[int, ...], placement: Placement, canvas: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """The boxes in canvas pixels, clipped to the picture, and which of them still show."""
    scale, shift = placement.mapping(picture)
    shown = np.minimum(np.subtract(placement.size, placement.offset), canvas)
    corners = np.sort(boxes.reshape(-1, 2, 2) * scale + shift, 1).clip(0, shown[::-1])
    return corners.reshape(-1, 4), (corners[:, 1] - corners[:, 0] > _MIN_SIDE).all(1)
