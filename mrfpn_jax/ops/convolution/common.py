"""What the CPU's lowerings share."""

import operator
from collections.abc import Iterable
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mrfpn_jax.ops.fusion import isolated
from mrfpn_jax.ops.padding import Pads

Kernels = tuple[Array, ...]
Gradients = tuple[Array, Kernels]  # of the input, and of each kernel
# Matrix products with a side under this leave the vector units idle.
_BUNDLE_CHANNELS = 32


def total(terms: Iterable[Array]) -> Array:
    return reduce(operator.add, terms)


def pad(x: Array, pads: Pads) -> Array:
    return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (*pads[0], 0), (*pads[1], 0), (0, 0, 0)])


def transform(matrix: np.ndarray, x: Array) -> Array:
    """`matrix` times the leading axis of `x`."""
    return lax.dot_general(matrix.astype(x.dtype), x, (((1,), (0,)), ((), ())))


def times_transposed(a: Array, b: Array) -> Array:
    """a bᵀ. As `a @ b.mT`, XLA would often transpose `b` in memory."""
    return jnp.einsum("...ik,...jk->...ij", a, b)


def summed_products(a: Array, b: Array) -> Array:
    """aᵀ b. XLA is faster at it once the narrower of the two is transposed in memory."""
    if b.shape[-1] < a.shape[-1]:
        return summed_products(b, a).mT
    return isolated(jnp.matrix_transpose, a) @ b


def phase_filters(kernel: Array, stride: int, pads: Pads) -> tuple[Array, Pads]:
    """The transposed convolution as one small filter for each of the stride² pixel phases.

    `kernel` [k, k, C] becomes [taps, stride, taps, stride, C]. The pads are for its input.
    """
    # Lead the kernel with zeros until the padding is a whole number of strides.
    leads = [-before % stride for before, _ in pads]
    taps = -(-(len(kernel) + max(leads)) // stride)
    spare = [(lead, taps * stride - len(kernel) - lead) for lead in leads]
    phases = jnp.pad(kernel, [*spare, (0, 0)]).reshape(taps, stride, taps, stride, -1)
    below, right = (-(-before // stride) for before, _ in pads)
    return phases[::-1, :, ::-1], ((taps - 1 - below, below), (taps - 1 - right, right))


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
