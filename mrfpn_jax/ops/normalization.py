"""Training-mode batch normalisation, fused with its activation."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

Activation = Callable[[Array], Array]
_Saved = tuple[Array, Array, Array, Array, Array]


def identity(x: Array) -> Array:
    return x


def at_least_float32(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def normalize(
    x: Array,
    mean: Array,
    variance: Array,
    scale: Array,
    bias: Array,
    epsilon: float,
    activation: Activation,
) -> Array:
    """activation(scale * (x - mean) / sqrt(variance + epsilon) + bias), in the dtype of `x`."""
    gain = scale * lax.rsqrt(variance + epsilon)
    return activation((at_least_float32(x) - mean) * gain + bias).astype(x.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def batch_norm(
    x: Array, scale: Array, bias: Array, epsilon: float, activation: Activation
) -> tuple[Array, Array, Array]:
    """The activated output, and the batch's mean and variance (which carry no gradient).

    Under `jit`, a sharded batch gets the statistics of the global batch. Only `x` is kept
    for the backward pass, where autodiff would keep three arrays of its size.
    """
    return _forward(x, scale, bias, epsilon, activation)[0]


def _channel_mean(x: Array) -> Array:
    return x.mean(tuple(range(x.ndim - 1)))


@partial(jax.jit, static_argnums=(3, 4))
def _forward(
    x: Array, scale: Array, bias: Array, epsilon: float, activation: Activation
) -> tuple[tuple[Array, Array, Array], _Saved]:
    wide = at_least_float32(x)
    mean = _channel_mean(wide)
    variance = jnp.maximum(_channel_mean(wide * wide) - mean * mean, 0)
    y = normalize(x, mean, variance, scale, bias, epsilon, activation)
    return (y, mean, variance), (x, mean, variance, scale, bias)


@partial(jax.jit, static_argnums=(0, 1))
def _backward(
    epsilon: float, activation: Activation, saved: _Saved, cotangents: tuple[Array, Array, Array]
) -> tuple[Array, Array, Array]:
    x, mean, variance, scale, bias = saved
    wide, count = at_least_float32(x), x.size // x.shape[-1]
    inverse_std = lax.rsqrt(variance + epsilon)
    gain = scale * inverse_std
    # Spelled unlike the forward pass, or XLA would keep that result instead of recomputing it.
    pre_activation = wide * gain + (bias - mean * gain)
    (dz,) = jax.vjp(activation, pre_activation)[1](at_least_float32(cotangents[0]))
    dz_mean = _channel_mean(dz)
    dz_covariance = (_channel_mean(dz * wide) - dz_mean * mean) * inverse_std
    slope = dz_covariance * inverse_std * gain
    offset = slope * mean - dz_mean * gain
    dx = dz * gain - wide * slope + offset
    return dx.astype(x.dtype), dz_covariance * count, dz_mean * count


batch_norm.defvjp(_forward, _backward)
