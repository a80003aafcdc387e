"""Depthwise convolution and its gradients, written so that XLA:CPU fuses each into one loop."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mrfpn_jax.ops.convolution.common import Gradients, Kernels, pad, phase_filters, total
from mrfpn_jax.ops.fusion import isolated
from mrfpn_jax.ops.padding import Padding, window_pads

# LLVM unrolls a sum up to this long, and can then vectorise it over the channels.
_LONGEST_RUN = 20


def convolve(x: Array, kernels: Kernels, stride: int, padding: Padding) -> Array:
    kernel, pads = kernels[0][:, :, 0], window_pads(x.shape, len(kernels[0]), stride, padding)
    return isolated(partial(_shifted_sum, stride=stride), pad(x, pads), kernel)


def gradients(x: Array, kernels: Kernels, dy: Array, stride: int, padding: Padding) -> Gradients:
    kernel, pads = kernels[0][:, :, 0], window_pads(x.shape, len(kernels[0]), stride, padding)
    phases, dy_pads = phase_filters(kernel, stride, pads)
    padded_dy, ((top, _), (left, _)) = pad(dy, dy_pads), dy_pads

    def kernel_gradient(padded_x: Array, padded_dy: Array) -> Array:
        inner = padded_dy[:, top : top + dy.shape[1], left : left + dy.shape[2]]
        return _window_products(padded_x, inner, len(kernel), stride)

    dx = isolated(_transposed_sum, padded_dy, phases)[:, : x.shape[1], : x.shape[2]]
    dkernel = isolated(kernel_gradient, pad(x, pads), padded_dy).sum((0, 1, 2))
    return dx, (dkernel[:, :, None],)


def _shifted_sum(padded: Array, kernel: Array, stride: int) -> Array:
    size = len(kernel)
    rows, columns = padded.shape[1] - size + 1, padded.shape[2] - size + 1
    taps = (
        padded[:, i : i + rows : stride, j : j + columns : stride] * kernel[i, j]
        for i, j in np.ndindex(size, size)
    )
    return total(taps)


def _transposed_sum(padded_dy: Array, phases: Array) -> Array:
    taps, stride = phases.shape[:2]
    rows, columns = padded_dy.shape[1] - taps + 1, padded_dy.shape[2] - taps + 1
    terms = (
        padded_dy[:, i : i + rows, None, j : j + columns, None] * phases[i, :, j, None]
        for i, j in np.ndindex(taps, taps)
    )
    return total(terms).reshape(len(padded_dy), rows * stride, columns * stride, -1)


def _window_products(padded: Array, dy: Array, size: int, stride: int) -> Array:
    """Each window times its output's gradient, summed over short runs: [B, H, runs, k, k, C]."""
    batch, rows, columns, channels = dy.shape
    run = max(length for length in range(1, _LONGEST_RUN + 1) if columns % length == 0)
    shape = (rows, columns // run, size, size, run)
    row, run_index, i, j, place = (lax.broadcasted_iota(jnp.int32, shape, n) for n in range(5))
    pixel = (row * stride + i) * padded.shape[2] + (run_index * run + place) * stride + j
    # The gather is fused as index arithmetic: the windows are never stored.
    windows = jnp.take(padded.reshape(batch, -1, channels), pixel, axis=1, mode="clip")
    products = windows * dy.reshape(batch, rows, columns // run, 1, 1, run, channels)
    # XLA hands a plain `a + b` reduction to a library, which would need `products` in memory.
    return lax.reduce(products, np.zeros((), dy.dtype), lambda a, b: a - (-b), (5,))
