"""Matrix products over the channels of a map."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from mrfpn_jax.ops.fusion import isolated
from mrfpn_jax.ops.imagewise import imagewise

_LARGE_MAP = 4096
_summed_over_pixels = partial(jnp.einsum, "...pi,...pj->...ij")


def product(x: Array, kernel: Array) -> Array:
    """`x` [B, ..., C] times `kernel`, which is [C, O] or each image's own [B, C, O]."""
    rows = x.reshape(len(x), -1, x.shape[-1])
    return _matmul(rows, kernel.astype(x.dtype)).reshape(*x.shape[:-1], -1)


def gated_product(x: Array, kernel: Array, gate: Array | None) -> Array:
    """(`x` [B, H, W, C] times `gate` [B, C]) @ `kernel`. The gate scales whichever is smaller."""
    if gate is None:
        return product(x, kernel)
    if x.size // len(x) > 4 * kernel.size:
        return product(x, gate[..., None] * kernel)
    return product(x * gate[:, None, None].astype(x.dtype), kernel)


def _rows_for(kernel: Array, x: Array) -> Array:
    return x if kernel.ndim == 3 else lax.collapse(x, 0, 2)


@jax.custom_vjp
def _matmul(x: Array, kernel: Array) -> Array:
    return (_rows_for(kernel, x) @ kernel).reshape(*x.shape[:2], -1)


@jax.jit
def _gradients(inputs: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = inputs
    dx = jnp.einsum("...po,...co->...pc", _rows_for(kernel, dy), kernel).reshape(x.shape)

    def plain(x: Array, dy: Array) -> Array:
        return _summed_over_pixels(_rows_for(kernel, x), _rows_for(kernel, dy))

    def on_cpu(x: Array, dy: Array) -> Array:
        """Several times as fast with the narrower of the two first, and long sums cut up."""
        if x.shape[-1] > dy.shape[-1]:
            return on_cpu(dy, x).mT
        if kernel.ndim == 3:
            return isolated(_summed_over_pixels, x, dy)
        if x.shape[1] >= _LARGE_MAP:
            return isolated(_summed_over_pixels, x, dy).sum(0)
        # The sum over devices stays outside: within `isolated`, it could deadlock.
        return imagewise(lambda *maps: isolated(plain, *maps)[None], x, dy).sum(0)

    return dx, lax.platform_dependent(x, dy, cpu=on_cpu, default=plain)


_matmul.defvjp(lambda x, kernel: (_matmul(x, kernel), (x, kernel)), _gradients)
