"""Grouped convolution as a matrix product with each window. XLA's own gradient is a scalar loop."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from mrfpn_jax.ops.convolution.common import Kernels, bundled, pad
from mrfpn_jax.ops.padding import Padding, window_pads


def convolve(x: Array, kernels: Kernels, stride: int, padding: Padding) -> Array:
    (kernel,), (batch, height, width, channels) = kernels, x.shape
    size, weights = len(kernel), bundled(kernel, channels)
    rows, columns, reach = -(-height // stride), -(-width // stride), (size - 1) // stride
    (top, _), (left, _) = window_pads(x.shape, size, stride, padding)
    bottom, right = (
        (rows + reach) * stride - height - top,
        (columns + reach) * stride - width - left,
    )
    # Split by phase, since the gradient of a strided slice is slow.
    phases = pad(x, ((top, bottom), (left, right))).reshape(
        batch, rows + reach, stride, columns + reach, stride, weights.shape[1], -1
    )
    phases = phases.transpose(2, 4, 5, 0, 1, 3, 6)
    taps = [
        phases[i % stride, j % stride, :, :, i // stride :, j // stride :][:, :, :rows, :columns]
        for i, j in np.ndindex(size, size)
    ]
    windows = jnp.concatenate(taps, -1).reshape(weights.shape[1], batch * rows * columns, -1)
    y = windows @ weights.swapaxes(0, 1).reshape(len(windows), windows.shape[2], -1)
    return y.swapaxes(0, 1).reshape(batch, rows, columns, -1)
