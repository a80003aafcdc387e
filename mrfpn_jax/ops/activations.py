"""Activations."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mrfpn_jax.ops.fusion import isolated_on_cpu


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


@jax.custom_vjp
def biased_relu(terms: tuple[Array, ...], bias: Array) -> Array:
    """relu(sum of `terms` + `bias`), keeping only its output for the backward pass.

    Left alone, XLA:CPU works out each residual sum again from the start of its stage.
    """
    return _biased_relu(terms, bias)[0]


@jax.jit
def _biased_relu(terms: tuple[Array, ...], bias: Array) -> tuple[Array, Any]:
    def activate(bias: Array, *terms: Array) -> Array:
        return jnp.maximum(sum(terms, bias), 0).astype(terms[0].dtype)

    y = isolated_on_cpu(activate, bias, *terms)
    return y, (y, (None,) * len(terms), bias)


@jax.jit
def _biased_relu_gradients(saved: Any, dy: Array) -> tuple[tuple[Array, ...], Array]:
    y, terms, bias = saved
    dz = isolated_on_cpu(lambda y, dy: jnp.where(y > 0, dy, 0), y, dy)
    return (dz,) * len(terms), dz.sum(range(dz.ndim - 1), bias.dtype)


biased_relu.defvjp(_biased_relu, _biased_relu_gradients)
