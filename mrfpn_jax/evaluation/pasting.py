"""A mask head's small output, pasted into its box at the picture's own size."""

import math
from collections.abc import Sequence

import numpy as np

from mrfpn_jax.data import masks


def pasted(probabilities: np.ndarray, box: Sequence[float], size: Sequence[int]) -> masks.Rle:
    """Bilinear at each pixel's centre, with zeros around the mask, and cut at one half.

    Nothing outside the box can reach that, so the work follows the box and not the picture.
    """
    top, down = _weights(box[1], box[3], size[0], probabilities.shape[0])
    left, across = _weights(box[0], box[2], size[1], probabilities.shape[1])
    return masks.from_window((across @ probabilities.T @ down.T).T >= 0.5, top, left, size)


def _weights(start: float, end: float, length: int, cells: int) -> tuple[int, np.ndarray]:
    """The first pixel that the box touches, and [pixels, cells] what each takes from each cell."""
    first, last = max(math.floor(start), 0), min(math.ceil(end), length)
    centres = np.arange(first, last if end > start else first) + 0.5
    at = ((centres - start) * cells / (end - start or 1) - 0.5).astype(np.float32)
    return first, np.maximum(1 - abs(at[:, None] - np.arange(cells, dtype=np.float32)), 0)
