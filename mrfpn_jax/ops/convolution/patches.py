"""Convolution as a matrix product with each window, where no transform would help."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from mrfpn_jax.ops.convolution.common import (
    Gradients,
    Kernels,
    bundled,
    pad,
    phase_filters,
    times_transposed,
)
from mrfpn_jax.ops.fusion import isolated
from mrfpn_jax.ops.padding import Padding, Pads, window_pads


def convolve(x: Array, kernels: Kernels, stride: int, padding: Padding) -> Array:
    size, weights = len(kernels[0]), _matrices(kernels[0], x.shape[-1])
    pads = window_pads(x.shape, size, stride, padding)
    y = _windows(x, size, stride, pads, len(weights)) @ weights
    return y.swapaxes(0, 1).reshape(len(x), -(-x.shape[1] // stride), -(-x.shape[2] // stride), -1)


def gradients(x: Array, kernels: Kernels, dy: Array, stride: int, padding: Padding) -> Gradients:
    size, (batch, height, width, channels) = len(kernels[0]), x.shape
    pads = window_pads(x.shape, size, stride, padding)
    weights, to_kernel = jax.vjp(partial(_matrices, channels=channels), kernels[0])
    bundles, _, outputs = weights.shape
    windows = _windows(x, size, stride, pads, bundles)
    dy_rows = dy.reshape(-1, bundles, outputs).swapaxes(0, 1)
    dkernels = to_kernel(jnp.einsum("gpi,gpo->gio", windows, dy_rows))

    by_tap = weights.reshape(bundles, size, size, -1).transpose(1, 2, 0, 3)
    phases, dy_pads = phase_filters(by_tap.reshape(size, size, -1), stride, pads)
    taps = len(phases)
    phases = phases.reshape(*phases.shape[:4], bundles, -1, outputs).transpose(4, 1, 3, 5, 0, 2, 6)
    phases = phases.reshape(bundles, -1, taps**2 * outputs)
    dx = times_transposed(_windows(dy, taps, 1, dy_pads, bundles), phases)
    dx = dx.reshape(bundles, *dy.shape[:3], stride, stride, -1).transpose(1, 2, 4, 3, 5, 0, 6)
    return dx.reshape(batch, dy.shape[1] * stride, -1, channels)[:, :height, :width], dkernels


def _matrices(kernel: Array, channels: int) -> Array:
    """[bundles, k² * inputs, outputs]"""
    return lax.collapse(bundled(kernel, channels).swapaxes(0, 1), 1, 3)


def _windows(x: Array, size: int, stride: int, pads: Pads, bundles: int) -> Array:
    """[bundles, pixels, k² * channels]"""
    batch, height, width, channels = (x := pad(x, pads)).shape
    rows, columns = (height - size) // stride + 1, (width - size) // stride + 1
    shape = (bundles, batch, rows, columns, size, size)

    def gather(runs: Array) -> Array:
        bundle, image, row, column, i, j = (lax.broadcasted_iota(int, shape, n) for n in range(6))
        pixel = (image * height + row * stride + i) * width + column * stride + j
        return jnp.take(runs, pixel * bundles + bundle, axis=0, mode="clip")

    windows = isolated(gather, x.reshape(-1, channels // bundles))
    return windows.reshape(bundles, batch * rows * columns, -1)
