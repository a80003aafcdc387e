"""Depthwise convolution and its gradients, written so that XLA:CPU fuses each into one loop."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mrfpn_jax.ops.convolution.common import Gradients, Kernels, pad, phase_filters, total
from mrfpn_jax.ops.fusion import isolated, stored
from mrfpn_jax.ops.padding import Padding, window_pads

# XLA does not vectorise a reduction, so sums up to this long are written out.
# Small maps take short ones, which compile faster.
_LONG_RUN, _SHORT_RUN, _FEW_PRODUCTS = 20, 5, 2**22


def convolve(x: Array, kernels: Kernels, stride: int, padding: Padding) -> Array:
    kernel, pads = kernels[0][:, :, 0], window_pads(x.shape, len(kernels[0]), stride, padding)
    return isolated(partial(_shifted_sum, stride=stride), pad(x, pads), kernel)


def convolve_fusibly(x: Array, kernels: Kernels, stride: int, padding: Padding) -> Array:
    """What follows joins its loop. A backward pass would run that loop again for each use."""
    kernel, pads = kernels[0][:, :, 0], window_pads(x.shape, len(kernels[0]), stride, padding)
    return _shifted_sum(stored(pad(x, pads)), kernel, stride)


def gradients(x: Array, kernels: Kernels, dy: Array, stride: int, padding: Padding) -> Gradients:
    kernel, pads = kernels[0][:, :, 0], window_pads(x.shape, len(kernels[0]), stride, padding)
    phases, dy_pads = phase_filters(kernel, stride, pads)
    padded_dy, ((top, _), (left, _)) = pad(dy, dy_pads), dy_pads

    products = partial(
        _window_products, size=len(kernel), stride=stride, start=(top, left), shape=dy.shape
    )
    dx = isolated(_transposed_sum, padded_dy, phases)[:, : x.shape[1], : x.shape[2]]
    dkernel = isolated(products, pad(x, pads), padded_dy).sum((0, 1, 2))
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


def _window_products(
    padded: Array,
    padded_dy: Array,
    size: int,
    stride: int,
    start: tuple[int, int],
    shape: tuple[int, ...],
) -> Array:
    """Each window times its output's gradient, summed over short runs: [B, H, runs, k, k, C].

    That gradient has `shape`, and lies in `padded_dy` from `start`.
    """
    (batch, rows, columns, channels), (top, left) = shape, start
    longest = _SHORT_RUN if math.prod(shape) * size**2 <= _FEW_PRODUCTS else _LONG_RUN
    run = max(length for length in range(1, longest + 1) if columns % length == 0)
    grid = (rows, columns // run, size, size)
    row, run_index, i, j = (lax.broadcasted_iota(jnp.int32, grid, n) for n in range(4))
    first = (row * stride + i) * padded.shape[2] + run_index * run * stride + j
    pixels = padded.reshape(batch, -1, channels)

    def term(place: int) -> Array:
        # The gather is fused as index arithmetic: the windows are never stored.
        windows = jnp.take(pixels, first + place * stride, axis=1, mode="clip")
        corner, end = (0, top, left + place, 0), (batch, top + rows, left + columns, channels)
        dy = lax.slice(padded_dy, corner, end, (1, 1, run, 1))
        return windows * lax.broadcast_in_dim(dy, windows.shape, (0, 1, 2, 5))

    return total(map(term, range(run)))
