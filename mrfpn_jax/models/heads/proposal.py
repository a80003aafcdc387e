"""The head of a region proposal network."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from mrfpn_jax.models.layers import Pointwise
from mrfpn_jax.ops.convolution import convolve
from mrfpn_jax.ops.normalization import at_least_float32

_INIT = nn.initializers.normal(0.01)


class ProposalHead(nn.Module):
    """For each of a cell's `anchors`: four offsets, then the logit of being an object."""

    anchors: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """A map [B, H, W, C], or cells' windows [B, N, 3, 3, C], to [B, cells, anchors, 5]."""
        width = x.shape[-1]
        kernel = self.param("kernel", _INIT, (3, 3, width, width), jnp.float32).astype(x.dtype)
        bias = self.param("bias", nn.initializers.zeros, (width,), jnp.float32)
        y = convolve(x, kernel) if x.ndim == 4 else lax.collapse(x, 2) @ kernel.reshape(-1, width)
        output = Pointwise(5 * self.anchors, _INIT, nn.initializers.zeros, name="output")
        return output(nn.relu(at_least_float32(y) + bias)).reshape(len(x), -1, self.anchors, 5)
