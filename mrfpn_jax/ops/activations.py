"""Activations."""

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_jvp
def swish(x: Array) -> Array:
    """x * sigmoid(x). The tanh form has no division, which XLA would not fuse."""
    half = 0.5 * x
    return half * jnp.tanh(half) + half


@swish.defjvp
def _swish_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    half = 0.5 * x
    tanh = jnp.tanh(half)
    return swish(x), dx * (0.5 * (1 + tanh) * (1 + half * (1 - tanh)))
