"""Large grouped kernels, through a Fourier transform down the columns.

At each frequency a k x k kernel is a row of k taps. One matrix product for each group applies
all k to every column, and the results are shifted and added. That takes 1.5 k multiplications
where the plain form takes k², in products wide enough to be fast.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mrfpn_jax.ops.convolution.common import Gradients, Kernels, times_transposed, total, transform

# Beyond the first size, points are taken in lots of the second, which stay in the cache.
_WHOLE_VALUES, _LOT_VALUES = 2**21, 2**18


class _Basis(NamedTuple):
    """Matrices from rows to points. A complex product takes three real ones, so three points."""

    inputs: np.ndarray
    taps: np.ndarray
    outputs: np.ndarray
    lots: int

    def for_size(self, size: int) -> np.ndarray:
        margin = (self.taps.shape[1] - size) // 2
        return self.taps[:, margin : margin + size]


def _basis(x: Array, kernels: Kernels) -> _Basis:
    height, reach = x.shape[1], max(map(len, kernels)) // 2
    # Long enough that nothing wraps around; odd, so that only frequency 0 is real.
    period = (height + reach) | 1
    turns = 2j * np.pi * np.arange(1, period // 2 + 1)[:, None] / period
    rows, taps = np.exp(-turns * np.arange(height)), np.exp(turns * np.arange(-reach, reach + 1))
    (a, b), (c, d) = (rows.real, rows.imag), (taps.real, taps.imag)
    matrices = (
        np.vstack([np.ones(height), a + b, a, b]),
        np.vstack([np.ones(2 * reach + 1), c, d - c, c + d]),
        np.vstack([np.ones(height), 2 * (a + b), 2 * b, -2 * a]) / period,
    )
    points, values = len(matrices[0]), x.size // height
    lot = points if points * values <= _WHOLE_VALUES else max(_LOT_VALUES // values, 1)
    lots = -(-points // lot)
    spare = ((0, -points % lots), (0, 0))
    inputs, taps, outputs = (np.pad(matrix, spare) for matrix in matrices)
    return _Basis(inputs, taps, outputs, lots)


def convolve(x: Array, kernels: Kernels) -> Array:
    if x.shape[1] > x.shape[2]:  # the transform's cost grows with the side that it runs along
        return convolve(*_turned(x, kernels)).swapaxes(1, 2)
    basis = _basis(x, kernels)

    def at_points(points: Array, filters: list[Array]) -> Array:
        outputs = []
        for weights in filters:
            count, groups, size, _, depth = weights.shape
            inputs = points.reshape(count, groups, depth, -1)
            by_tap = weights.reshape(count, groups, -1, depth) @ inputs
            by_tap = by_tap.reshape(count, groups, size, -1, *points.shape[2:])
            y = total(_shifted(by_tap[:, :, j], (size // 2 - j) * len(x)) for j in range(size))
            outputs.append(y.reshape(count, -1, *points.shape[2:]))
        return jnp.concatenate(outputs, 1)

    filters = [_filters(basis, kernel, x.shape[-1], (0, 3, 1, 4, 2)) for kernel in kernels]
    y = _in_lots(at_points, basis.lots, _to_points(basis.inputs, x), filters)
    return _to_pixels(basis.outputs, y, len(x))


def gradients(x: Array, kernels: Kernels, dy: Array) -> Gradients:
    if x.shape[1] > x.shape[2]:
        return _turned(*gradients(*_turned(x, kernels), dy.swapaxes(1, 2)))
    basis, ends = _basis(x, kernels), np.cumsum([kernel.shape[-1] for kernel in kernels])

    def at_points(points: Array, dy: Array, filters: list[Array]) -> tuple[Array, list[Array]]:
        dpoints, dfilters = [], []
        for weights, part in zip(filters, jnp.split(dy, ends[:-1], 1), strict=True):
            count, groups, depth, size, outputs = weights.shape
            part = part.reshape(count, groups, outputs, *part.shape[2:])
            by_tap = jnp.stack([_shifted(part, (j - size // 2) * len(x)) for j in range(size)], 2)
            by_tap = by_tap.reshape(count, groups, size * outputs, -1)
            product = weights.reshape(count, groups, depth, -1) @ by_tap
            dpoints.append(product.reshape(points.shape))
            product = times_transposed(by_tap, points.reshape(count, groups, depth, -1))
            dfilters.append(product.reshape(count, groups, size, outputs, depth))
        return total(dpoints), dfilters

    filters = [_filters(basis, kernel, x.shape[-1], (0, 3, 2, 1, 4)) for kernel in kernels]
    points = _to_points(basis.inputs, x), _to_points(basis.outputs, dy)
    dpoints, dfilters = _in_lots(at_points, basis.lots, *points, filters)
    dkernels = tuple(
        transform(basis.for_size(len(kernel)).T, part)
        .transpose(0, 2, 4, 1, 3)
        .reshape(kernel.shape)
        for kernel, part in zip(kernels, dfilters, strict=True)
    )
    return _to_pixels(basis.inputs, dpoints, len(x)), dkernels


def _turned(x: Array, kernels: Kernels) -> tuple[Array, Kernels]:
    return x.swapaxes(1, 2), tuple(kernel.swapaxes(0, 1) for kernel in kernels)


def _filters(basis: _Basis, kernel: Array, channels: int, order: tuple[int, ...]) -> Array:
    """(point, tap, input, group, output), in `order`."""
    by_group = kernel.reshape(*kernel.shape[:3], channels // kernel.shape[2], -1)
    return transform(basis.for_size(len(kernel)), by_group.transpose(order))


def _to_points(matrix: np.ndarray, x: Array) -> Array:
    """[points, C, W * B]. With the images interleaved, a shift runs along one long axis."""
    return transform(matrix, lax.collapse(x.transpose(1, 3, 2, 0), 2))


def _to_pixels(matrix: np.ndarray, points: Array, batch: int) -> Array:
    pixels = transform(matrix.T, points)
    return pixels.reshape(*pixels.shape[:2], -1, batch).transpose(3, 0, 2, 1)


def _shifted(x: Array, by: int) -> Array:
    """Moved along the last axis, with zeros coming in."""
    by = int(np.clip(by, -x.shape[-1], x.shape[-1]))
    return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [(by, -by, 0)])


def _in_lots(function: Callable[..., Any], lots: int, *arguments: Any) -> Any:
    if lots == 1:
        return function(*arguments)
    split = jax.tree.map(lambda x: x.reshape(lots, -1, *x.shape[1:]), arguments)
    results = lax.map(lambda lot: function(*lot), split)
    return jax.tree.map(partial(lax.collapse, start_dimension=0, stop_dimension=2), results)
