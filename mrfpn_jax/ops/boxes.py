"""Box geometry. Every function broadcasts over leading axes."""

import math

import jax.numpy as jnp
from jax import Array

from mrfpn_jax.structures import Tensor

# Keeps exp() finite for an untrained head.
_MAX_LOG_GROWTH = math.log(1000 / 16)


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union; 0 for empty boxes. NumPy arrays stay NumPy, and float64."""
    xp = a.__array_namespace__()
    width = xp.minimum(a[..., 2], b[..., 2]) - xp.maximum(a[..., 0], b[..., 0])
    height = xp.minimum(a[..., 3], b[..., 3]) - xp.maximum(a[..., 1], b[..., 1])
    overlap = xp.maximum(width, 0) * xp.maximum(height, 0)
    return overlap / xp.maximum(area(a) + area(b) - overlap, 1e-12)


def clip(boxes: Array, size: Array) -> Array:
    """Clips to an image of `size` (height, width)."""
    return jnp.clip(boxes, 0, jnp.tile(size[..., ::-1], 2).astype(boxes.dtype))


def _centre_and_size(boxes: Array) -> tuple[Array, Array]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def encode(boxes: Array, anchors: Array) -> Array:
    """The offsets (tx, ty, tw, th) that move anchors onto boxes."""
    centre, size = _centre_and_size(boxes)
    anchor_centre, anchor_size = _centre_and_size(anchors)
    return jnp.concatenate(
        [(centre - anchor_centre) / anchor_size, jnp.log(size / anchor_size)], -1
    )


def decode(offsets: Array, anchors: Array) -> Array:
    """The inverse of `encode`."""
    anchor_centre, anchor_size = _centre_and_size(anchors)
    centre = offsets[..., :2] * anchor_size + anchor_centre
    half = jnp.exp(jnp.minimum(offsets[..., 2:], _MAX_LOG_GROWTH)) * anchor_size / 2
    return jnp.concatenate([centre - half, centre + half], -1)
