"""Moving feature maps between pyramid levels."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mrfpn_jax.ops.padding import Padding, window_pads


@partial(jax.jit, static_argnums=1)
def halve(x: Array, padding: Padding) -> Array:
    """EfficientDet's 3x3 max-pool of stride 2."""
    x = jnp.pad(x, ((0, 0), *window_pads(x.shape, 3, 2, padding), (0, 0)), constant_values=-np.inf)
    # As slices, because the gradient of `reduce_window` is a scalar loop on the CPU.
    for axis in (1, 2):
        last = x.shape[axis] - 2
        x = reduce(jnp.maximum, (lax.slice_in_dim(x, i, last + i, 2, axis) for i in range(3)))
    return x


@partial(jax.jit, static_argnums=1)
def resize(x: Array, shape: tuple[int, int]) -> Array:
    """Resizes to another level's (height, width): max-pool down, nearest neighbour up."""
    for axis, size in zip((1, 2), shape, strict=True):
        if size > x.shape[axis]:
            x = _repeat(x, axis, size)
        elif size < x.shape[axis]:
            x = _pool(x, axis, size)
    return x


def _repeat(x: Array, axis: int, size: int) -> Array:
    length = x.shape[axis]
    if size % length == 0:
        return jnp.repeat(x, size // length, axis)
    return jnp.take(x, np.arange(size) * length // size, axis, mode="clip")


def _pool(x: Array, axis: int, size: int) -> Array:
    """Windows do not overlap; the last is short where the length does not divide."""
    window = -(-x.shape[axis] // size)
    pads = [(0, window * size - x.shape[axis] if i == axis else 0) for i in range(x.ndim)]
    x = jnp.pad(x, pads, constant_values=-np.inf)
    return x.reshape(*x.shape[:axis], size, window, *x.shape[axis + 1 :]).max(axis + 1)
