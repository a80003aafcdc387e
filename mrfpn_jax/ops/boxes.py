"""Box geometry. Every function broadcasts over leading axes."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from mrfpn_jax.structures import Tensor

# Keeps exp() finite for an untrained head.
_MAX_LOG_GROWTH = math.log(1000 / 16)
# The heads of Fast R-CNN and ATSS predict offsets times these.
OFFSET_WEIGHTS = np.array([10, 10, 5, 5], np.float32)


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _spans(a: Tensor, b: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """The width and height that two boxes share, and those of the box around both.

    By selection, since the gradient of `maximum` can be lost (see `ops.resize`).
    """
    where = a.__array_namespace__().where

    def ordered(edge: int) -> tuple[Tensor, Tensor]:
        first, second = a[..., edge], b[..., edge]
        return where(first < second, first, second), where(first < second, second, first)

    axes = [(ordered(axis), ordered(axis + 2)) for axis in (0, 1)]
    shared = [where(end[0] > start[1], end[0] - start[1], 0) for start, end in axes]
    return shared, [end[1] - start[0] for start, end in axes]


def _overlap_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    width, height = _spans(a, b)[0]
    return width * height, area(a) + area(b) - width * height


def iou(a: Tensor, b: Tensor, smoothing: float = 0.0) -> Tensor:
    """Intersection over union; 0 for empty boxes. NumPy arrays stay NumPy, and float64.

    `smoothing` is an area that is added to both.
    """
    overlap, union = _overlap_and_union(a, b)
    return (overlap + smoothing) / _nonzero(union + smoothing)


def generalized_iou(a: Array, b: Array) -> Array:
    """IoU less the share of the box around both that neither covers (Rezatofighi et al., 2019)."""
    width, height = _spans(a, b)[1]
    return iou(a, b) - 1 + _overlap_and_union(a, b)[1] / _nonzero(width * height)


def _nonzero(divisor: Tensor) -> Tensor:
    return divisor.__array_namespace__().where(divisor > 1e-12, divisor, 1e-12)


def centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def margins(points: Array, boxes: Array) -> list[Array]:
    """From points (x, y) to the left, top, right and bottom edges. Positive inside."""
    x, y = points[..., 0], points[..., 1]
    return [x - boxes[..., 0], y - boxes[..., 1], boxes[..., 2] - x, boxes[..., 3] - y]


def centerness(points: Array, boxes: Array) -> Array:
    """FCOS's: 1 at a box's centre, 0 on its edges and outside."""
    left, top, right, bottom = (jnp.maximum(side, 0) for side in margins(points, boxes))
    nearer = jnp.minimum(left, right) * jnp.minimum(top, bottom)
    return jnp.sqrt(nearer / _nonzero(jnp.maximum(left, right) * jnp.maximum(top, bottom)))


def clip(boxes: Array, size: Array) -> Array:
    """Clips to an image of `size` (height, width)."""
    return jnp.clip(boxes, 0, jnp.tile(size[..., ::-1], 2).astype(boxes.dtype))


def _centre_and_size(boxes: Array) -> tuple[Array, Array]:
    return centres(boxes), boxes[..., 2:] - boxes[..., :2]


def encode(boxes: Array, anchors: Array) -> Array:
    """The offsets (tx, ty, tw, th) that move anchors onto boxes."""
    centre, size = _centre_and_size(boxes)
    anchor_centre, anchor_size = _centre_and_size(anchors)
    return jnp.concatenate(
        [(centre - anchor_centre) / anchor_size, jnp.log(size / anchor_size)], -1
    )


def capped_exp(x: Array, cap: float) -> Array:
    return jnp.exp(jnp.where(x > cap, cap, x))


def decode(offsets: Array, anchors: Array) -> Array:
    """The inverse of `encode`."""
    anchor_centre, anchor_size = _centre_and_size(anchors)
    centre = offsets[..., :2] * anchor_size + anchor_centre
    half = capped_exp(offsets[..., 2:], _MAX_LOG_GROWTH) * anchor_size / 2
    return jnp.concatenate([centre - half, centre + half], -1)
