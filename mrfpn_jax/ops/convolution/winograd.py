"""3x3 convolution with a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray (2016).

Each 6x6 tile and each filter goes to 36 points, where convolving is a matrix product.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mrfpn_jax.ops.convolution.common import (
    Gradients,
    Kernels,
    bundled,
    pad,
    summed_products,
    times_transposed,
    total,
    transform,
)
from mrfpn_jax.ops.fusion import isolated

_TILE, _SPAN = 4, 6
_LOT_VALUES = 2**18


def _at_points(terms: int) -> np.ndarray:
    """Evaluates a polynomial at five points and at infinity. These points round least."""
    finite = np.vander([0, 1, -1, 2, -0.5], terms, increasing=True)
    return np.vstack([finite, np.eye(terms)[-1]])


_INPUT, _OUTPUT = np.linalg.inv(_at_points(_SPAN)).T, _at_points(_TILE)
_FILTER = np.kron(_at_points(3), _at_points(3))


def convolve(x: Array, kernels: Kernels) -> Array:
    return _in_lots(_convolve, x, kernels[0])


def gradients(x: Array, kernels: Kernels, dy: Array) -> Gradients:
    # Or XLA would keep the forward pass's points, which are over twice the size of `x`.
    x, dy = lax.optimization_barrier((x, dy))
    return _in_lots(_gradients, x, kernels[0], dy)


def _in_lots(function: Callable[..., Any], x: Array, kernel: Array, *rest: Array) -> Any:
    """Takes a few groups at a time, so that their points stay in the cache."""
    bundles = jax.eval_shape(partial(bundled, channels=x.shape[-1]), kernel).shape[1]
    fewest = min(x.size // _LOT_VALUES, bundles)
    lots = min(count for count in range(max(fewest, 1), bundles + 1) if bundles % count == 0)
    if lots == 1:
        return function(x, kernel, *rest)

    def one(lot: Array) -> Any:
        parts = ((whole, whole.shape[-1] // lots) for whole in (x, kernel, *rest))
        return function(*(lax.dynamic_slice_in_dim(a, lot * size, size, 3) for a, size in parts))

    results = lax.map(one, jnp.arange(lots))
    return jax.tree.map(lambda y: lax.collapse(jnp.moveaxis(y, 0, 3), 3), results)


def _convolve(x: Array, kernel: Array) -> Array:
    filters = transform(_FILTER, bundled(kernel, x.shape[-1]))
    return _to_pixels(_OUTPUT, _to_points(_INPUT, x, filters.shape[1]) @ filters, x.shape)


def _gradients(x: Array, kernel: Array, dy: Array) -> Gradients:
    bundle = partial(bundled, channels=x.shape[-1])
    filters = transform(_FILTER, bundle(kernel))
    bundles = filters.shape[1]
    # Mirrored transforms in place of mirrored filters.
    dx = times_transposed(_to_points(_INPUT[:, ::-1], dy, bundles), filters)
    points, dpoints = _to_points(_INPUT, x, bundles), _to_points(_OUTPUT, dy, bundles)
    if dy.shape[-1] < x.shape[-1]:  # so that the filters' gradient is transposed when it is small
        dweights = transform(_FILTER.T, summed_products(dpoints, points)).mT
    else:
        dweights = transform(_FILTER.T, jnp.einsum("pgtc,pgto->pgco", points, dpoints))
    dkernels = jax.vjp(bundle, kernel)[1](dweights)
    return _to_pixels(_OUTPUT[:, ::-1], dx, x.shape), dkernels


def _to_points(matrix: np.ndarray, x: Array, bundles: int) -> Array:
    """[36, bundles, tiles, channels]. Tiles overlap if `matrix` is wider than they are."""
    batch, height, width, _ = x.shape
    rows, columns, halo = -(-height // _TILE), -(-width // _TILE), (matrix.shape[1] - _TILE) // 2
    weights = matrix.T.astype(x.dtype)

    def down(x: Array) -> Array:
        return total(
            x[:, i : i + _TILE * (rows - 1) + 1 : _TILE, None] * weight[:, None, None]
            for i, weight in enumerate(weights)
        )

    def across(x: Array) -> Array:
        x = x.transpose(2, 0, 1, 3, 4)[:, None]
        return total(
            x[..., j : j + _TILE * (columns - 1) + 1 : _TILE, :] * weight.reshape(-1, 1, 1, 1, 1)
            for j, weight in enumerate(weights)
        )

    x = jnp.moveaxis(x.reshape(batch, height, width, bundles, -1), 3, 0)
    x = pad(lax.collapse(x, 0, 2), ((halo, -height % _TILE + halo), (halo, -width % _TILE + halo)))
    points = isolated(across, isolated(down, x))
    return points.reshape(_SPAN**2, bundles, batch * rows * columns, -1)


def _to_pixels(matrix: np.ndarray, points: Array, shape: tuple[int, ...]) -> Array:
    batch, height, width, _ = shape
    rows, columns = -(-height // _TILE), -(-width // _TILE)
    tiles = transform(np.kron(matrix, matrix).T, points)
    tiles = tiles.reshape(_TILE, _TILE, points.shape[1], batch, rows, columns, -1)
    y = tiles.transpose(3, 4, 0, 5, 1, 2, 6)
    return y.reshape(batch, rows * _TILE, columns * _TILE, -1)[:, :height, :width]
