"""Moving feature maps between pyramid levels, and max-pooling them.

The maxima here are selections. The gradient of `jnp.max` instead looks for the entries that
equal the result; XLA may compute those entries again with other rounding, and the gradient
is then lost in silence.
"""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mrfpn_jax.ops.padding import Padding, window_pads


@partial(jax.jit, static_argnums=1)
def halve(x: Array, padding: Padding) -> Array:
    """EfficientDet's 3x3 max-pool of stride 2."""
    rows, columns = window_pads(x.shape, 3, 2, padding)
    return _max_pool(_max_pool(x, 1, 3, 2, rows), 2, 3, 2, columns)


@partial(jax.jit, static_argnums=1)
def resize(x: Array, shape: tuple[int, int]) -> Array:
    """Resizes to another level's (height, width): max-pool down, nearest neighbour up."""
    for axis, size in zip((1, 2), shape, strict=True):
        length = x.shape[axis]
        if size < length:
            # Windows do not overlap; the last is short where the length does not divide.
            window = -(-length // size)
            x = _max_pool(x, axis, window, window, (0, window * size - length))
        elif size % length == 0:
            x = jnp.repeat(x, size // length, axis)
        else:
            x = jnp.take(x, np.arange(size) * length // size, axis, mode="clip")
    return x


def global_max_pool(x: Array) -> Array:
    """[B, H, W, C] to [B, 1, 1, C]."""
    pixels = x.reshape(len(x), -1, x.shape[-1])
    is_highest = jnp.arange(pixels.shape[1])[:, None] == pixels.argmax(1, keepdims=True)
    return jnp.where(is_highest, pixels, 0).sum(1)[:, None, None]


def _max_pool(x: Array, axis: int, window: int, stride: int, pads: tuple[int, int]) -> Array:
    # As slices, because the gradient of `reduce_window` is a scalar loop on the CPU.
    x = jnp.pad(x, [pads if n == axis else (0, 0) for n in range(x.ndim)], constant_values=-np.inf)
    span = x.shape[axis] - window + 1
    taps = (lax.slice_in_dim(x, start, start + span, stride, axis) for start in range(window))
    return reduce(lambda best, tap: jnp.where(tap > best, tap, best), taps)
