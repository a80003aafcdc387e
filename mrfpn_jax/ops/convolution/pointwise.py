"""Dense 1x1 convolution as matrix products."""

import jax.numpy as jnp
from jax import Array

from mrfpn_jax.ops.convolution.common import Gradients, Kernels, summed_products, times_transposed
from mrfpn_jax.ops.padding import Padding


def convolve(x: Array, kernels: Kernels, stride: int, padding: Padding) -> Array:
    x = x[:, ::stride, ::stride]
    return (x.reshape(-1, x.shape[-1]) @ kernels[0][0, 0]).reshape(*x.shape[:-1], -1)


def gradients(x: Array, kernels: Kernels, dy: Array, stride: int, padding: Padding) -> Gradients:
    (batch, height, width, channels), rows = x.shape, dy.reshape(-1, dy.shape[-1])
    dkernel = summed_products(x[:, ::stride, ::stride].reshape(-1, channels), rows)
    dx = times_transposed(rows, kernels[0][0, 0]).reshape(batch, dy.shape[1], 1, -1, 1, channels)
    # Padded by phase, since padding between the elements is slow.
    skipped = (0, stride - 1)
    dx = jnp.pad(dx, ((0, 0), (0, 0), skipped, (0, 0), skipped, (0, 0)))
    dx = dx.reshape(batch, dy.shape[1] * stride, -1, channels)[:, :height, :width]
    return dx, (dkernel[None, None],)
