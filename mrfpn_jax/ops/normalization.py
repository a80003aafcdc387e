"""Batch and group normalisation by measured statistics, fused with their activation."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from mrfpn_jax.ops.products import product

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


def batch_norm(
    x: Array, scale: Array, bias: Array, epsilon: float, activation: Activation
) -> tuple[Array, Array, Array]:
    """The activated output, and the batch's mean and variance (which carry no gradient).

    Under `jit`, a sharded batch gets the statistics of the global batch.
    """
    return _standardise(x, scale, bias, epsilon, activation, None)


def pays_to_fold(x: Array) -> bool:
    """Whether `batch_norm_of_product` saves more on large maps than it spends on matrices."""
    return x.size // x.shape[-1] >= x.shape[-1] ** 2 / 16


@partial(jax.jit, static_argnums=(4, 5))
def batch_norm_of_product(
    x: Array, kernel: Array, scale: Array, bias: Array, epsilon: float, activation: Activation
) -> tuple[Array, Array, Array]:
    """`batch_norm` of `x @ kernel`, with no pass over that product in either direction.

    Its statistics follow from the mean and covariance of `x`, and fold into the kernel.
    """
    exact = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    centre = _channel_mean(at_least_float32(x), None)
    centred = (x - centre).astype(x.dtype)
    covariance = _covariance(centred.reshape(-1, x.shape[-1]))
    variance = (exact(covariance, kernel) * kernel).sum(0)
    variance = jnp.where(variance > 0, variance, 0)  # not `maximum`: see `ops.resize`
    y = product(centred, kernel * scale * lax.rsqrt(variance + epsilon))
    y = _activated(y, bias, activation)
    return y, *lax.stop_gradient((exact(centre, kernel), variance))


@jax.custom_vjp
def _covariance(rows: Array) -> Array:
    wide = jnp.promote_types(rows.dtype, jnp.float32)
    return jnp.einsum("pi,pj->ij", rows, rows, preferred_element_type=wide) / len(rows)


# One product, where autodiff would take two.
_covariance.defvjp(
    lambda rows: (_covariance(rows), rows),
    lambda rows, d: (rows @ ((d + d.T) / len(rows)).astype(rows.dtype),),
)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _activated(x: Array, bias: Array, activation: Activation) -> Array:
    return activation(x + bias).astype(x.dtype)


def _activated_gradients(
    activation: Activation, saved: tuple[Array, Array], dy: Array
) -> tuple[Array, Array]:
    x, bias = saved
    # Spelled unlike the forward pass, or XLA would keep that result instead of recomputing it.
    (dz,) = jax.vjp(activation, x - lax.optimization_barrier(-bias))[1](at_least_float32(dy))
    return dz.astype(x.dtype), dz.sum(range(dz.ndim - 1))


_activated.defvjp(lambda x, bias, f: (_activated(x, bias, f), (x, bias)), _activated_gradients)


def group_norm(
    x: Array, scale: Array, bias: Array, epsilon: float, activation: Activation, groups: int
) -> Array:
    """By each image's own statistics, in `groups` runs of channels (Wu and He, 2018)."""
    return _standardise(x, scale, bias, epsilon, activation, groups)[0]


# Only `x` is kept for the backward pass, where autodiff would keep three arrays of its size.
@partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def _standardise(
    x: Array, scale: Array, bias: Array, epsilon: float, activation: Activation, groups: int | None
) -> tuple[Array, Array, Array]:
    return _forward(x, scale, bias, epsilon, activation, groups)[0]


def _channel_mean(x: Array, groups: int | None) -> Array:
    return x.mean((1, 2), keepdims=True) if groups else x.mean(tuple(range(x.ndim - 1)))


def _pooled(by_channel: Array, groups: int | None) -> Array:
    """Each channel takes its group's mean."""
    if not groups:
        return by_channel
    members = by_channel.reshape(len(by_channel), groups, -1)
    means = jnp.broadcast_to(members.mean(2, keepdims=True), members.shape)
    return means.reshape(by_channel.shape)


@partial(jax.jit, static_argnums=(3, 4, 5))
def _forward(
    x: Array, scale: Array, bias: Array, epsilon: float, activation: Activation, groups: int | None
) -> tuple[tuple[Array, Array, Array], _Saved]:
    wide = at_least_float32(x)
    mean, square = (_pooled(_channel_mean(power, groups), groups) for power in (wide, wide * wide))
    variance = jnp.maximum(square - mean * mean, 0)
    y = normalize(x, mean, variance, scale, bias, epsilon, activation)
    return (y, mean, variance), (x, mean, variance, scale, bias)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _backward(
    epsilon: float,
    activation: Activation,
    groups: int | None,
    saved: _Saved,
    cotangents: tuple[Array, Array, Array],
) -> tuple[Array, Array, Array]:
    x, mean, variance, scale, bias = saved
    wide, count = at_least_float32(x), x.size // mean.size
    inverse_std = lax.rsqrt(variance + epsilon)
    gain = scale * inverse_std
    # Spelled unlike the forward pass, or XLA would keep that result instead of recomputing it.
    pre_activation = wide * gain + (bias - mean * gain)
    (dz,) = jax.vjp(activation, pre_activation)[1](at_least_float32(cotangents[0]))
    dz_mean = _channel_mean(dz, groups)
    dz_covariance = (_channel_mean(dz * wide, groups) - dz_mean * mean) * inverse_std
    slope = _pooled(dz_covariance * gain, groups) * inverse_std
    offset = slope * mean - _pooled(dz_mean * gain, groups)
    dx = dz * gain - wide * slope + offset
    dscale, dbias = (part.reshape(-1, len(scale)).sum(0) for part in (dz_covariance, dz_mean))
    return dx.astype(x.dtype), dscale * count, dbias * count


_standardise.defvjp(_forward, _backward)
