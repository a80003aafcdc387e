"""What the CPU's lowerings share."""

import operator
from collections.abc import Callable, Iterable
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from mrfpn_jax.ops.padding import Pads

Kernels = tuple[Array, ...]
Gradients = tuple[Array, Kernels]  # of the input, and of each kernel
# Matrix products with a side under this leave the vector units idle.
_BUNDLE_CHANNELS = 32


def isolated(function: Callable[..., Array], *arguments: Array) -> Array:
    """Calls `function` as a loop of its own.

    Otherwise XLA fuses in whatever produced the arguments and repeats that for every tap,
    ten times slower. `optimization_barrier` does not stop it on every jax version.
    """
    return set_xla_metadata(jax.jit(function)(*arguments), inlineable="false")


def total(terms: Iterable[Array]) -> Array:
    return reduce(operator.add, terms)


def pad(x: Array, pads: Pads) -> Array:
    return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (*pads[0], 0), (*pads[1], 0), (0, 0, 0)])


def transform(matrix: np.ndarray, x: Array) -> Array:
    """`matrix` times the leading axis of `x`."""
    return lax.dot_general(matrix.astype(x.dtype), x, (((1,), (0,)), ((), ())))


def bundled(kernel: Array, channels: int) -> Array:
    """[k², bundles, inputs, outputs], with narrow groups joined into block-diagonal bundles."""
    size, _, depth, outputs = kernel.shape
    groups = channels // depth
    most = max(_BUNDLE_CHANNELS // depth, 1)
    joined = max(count for count in range(1, most + 1) if groups % count == 0)
    blocks = kernel.reshape(size**2, depth, groups // joined, 1, joined, -1)
    blocks = blocks.transpose(0, 2, 3, 1, 4, 5)
    if joined > 1:
        blocks = jnp.where(np.eye(joined, dtype=bool)[:, None, :, None], blocks, 0)
    return blocks.reshape(size**2, groups // joined, joined * depth, outputs // groups * joined)
