"""Drawing a balanced sample of anchors or proposals."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mrfpn_jax.ops.imagewise import imagewise


class Sample(NamedTuple):
    """All [B, S]. The positives come first, then the negatives, then any padding."""

    chosen: Array
    positive: Array
    valid: Array


def priorities(key: Array, shape: tuple[int, ...]) -> Array:
    return jax.random.uniform(key, shape, jnp.float32)


def sample(key: Array, positive: Array, negative: Array, size: int, most_positives: int) -> Sample:
    """`size` of each image's candidates [B, N]. Negatives fill what the positives leave."""
    size, priority = min(size, positive.shape[1]), priorities(key, positive.shape)
    (drawn, positives), (others, negatives) = (
        imagewise(partial(lax.top_k, k=size), jnp.where(wanted, priority, -1))
        for wanted in (positive, negative)
    )
    is_positive = (drawn >= 0) & (jnp.arange(size) < most_positives)
    place = jnp.maximum(jnp.arange(size) - is_positive.sum(1, keepdims=True), 0)
    others, negatives = take(others, place), take(negatives, place)
    chosen = jnp.where(is_positive, positives, negatives)
    return Sample(chosen, is_positive, is_positive | (others >= 0))


def take(slots: Array, index: Array) -> Array:
    """Each image's `index` [B, ...] of its `slots` [B, N, ...]."""
    return jax.vmap(partial(jnp.take, axis=0, mode="clip"))(slots, index)


def rows_of(parts: list[Array], index: Array) -> Array:
    """`concatenate(parts)[index]`, without the copy."""
    rows, start = jnp.take(parts[0], index, axis=0, mode="clip"), len(parts[0])
    for part in parts[1:]:
        own = jnp.take(part, index - start, axis=0, mode="clip")
        rows, start = jnp.where(index[:, None] >= start, own, rows), start + len(part)
    return rows
