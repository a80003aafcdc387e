"""Polygons and run-length encodings (RLE), to RLE and to pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from hotcoco import mask as rle_ops

from mrfpn_jax.data.records import Segmentation

Rle = Any  # {"size": [height, width], "counts": text}
# Drawing an edge takes memory by its length, so a wild vertex is refused.
_MAX_REACH = 10


def to_rle(segmentation: Segmentation, size: tuple[int, ...]) -> Rle:
    """The mask on a picture of `size`, as pycocotools draws it. Raises ValueError if damaged."""
    height, width = map(int, size)
    try:
        if isinstance(segmentation, dict):
            return _checked_rle(segmentation, height, width)
        rings = polygons(segmentation)
        if any(not np.abs(ring).max() <= _MAX_REACH * max(height, width) for ring in rings):
            raise ValueError("a polygon lies far outside the image")
    except (TypeError, KeyError, IndexError, OverflowError):
        raise ValueError("its segmentation is neither polygons nor RLE") from None
    drawn = [rle_ops.fr_poly(ring.ravel().tolist(), height, width) for ring in rings]
    return rle_ops.merge(drawn or [rle_ops.fr_bbox([0, 0, 0, 0], height, width)])


def _checked_rle(given: dict[str, Any], height: int, width: int) -> Rle:
    if list(given["size"]) != [height, width]:
        found = "x".join(map(str, given["size"][::-1]))
        raise ValueError(f"its mask is {found}, but the image is {width}x{height}")
    rle: Rle = {"size": [height, width], "counts": given["counts"]}
    if isinstance(counts := given["counts"], list):
        if sum(counts) > height * width or min(counts, default=0) < 0:
            raise ValueError("the runs of its mask do not fit the image")
        return rle_ops.frPyObjects(rle, height, width)
    area(rle)  # parses the text
    return rle


def polygons(segmentation: Segmentation) -> list[np.ndarray]:
    """The rings [P, 2] that enclose anything. Some tools leave out the outer list."""
    is_one_ring = all(not isinstance(part, list) or len(part) == 2 for part in segmentation)
    rings = [segmentation] if is_one_ring else segmentation
    points = [np.array(ring, np.float64).reshape(-1, 2) for ring in rings]
    return [ring for ring in points if len(ring) >= 3]


def box_outline(box: Sequence[float]) -> Segmentation:
    x0, y0, x1, y1 = box
    return [[x0, y0, x1, y0, x1, y1, x0, y1]]


def to_pixels(rle: Rle) -> np.ndarray:
    """[H, W] uint8: 1 on the object."""
    return rle_ops.decode(rle)


def area(rle: Rle) -> float:
    return float(rle_ops.area(rle))


def extent(rle: Rle) -> tuple[float, ...]:
    """x, y, width and height."""
    return tuple(rle_ops.to_bbox(rle).ravel().tolist())
