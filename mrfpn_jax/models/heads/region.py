"""The box and mask heads, on pooled regions [B, N, bins, bins, C]."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from mrfpn_jax.models.layers import Conv, Pointwise, scaled_init
from mrfpn_jax.ops.activations import biased_relu
from mrfpn_jax.ops.normalization import at_least_float32

_WIDENING = 4
_DENSE_INIT, _CONV_INIT = (
    scaled_init(1.0, "fan_in", "uniform"),
    scaled_init(2.0, "fan_out", "normal"),
)
_normal, _zeros = nn.initializers.normal, nn.initializers.zeros


class BoxHead(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, regions: Array) -> tuple[Array, Array]:
        """Logits [B, N, 1 + K], with the background's first, and offsets [B, N, K, 4]."""
        x, width = lax.collapse(regions, 2), _WIDENING * regions.shape[-1]
        for layer in range(2):
            x = nn.relu(Pointwise(width, _DENSE_INIT, _zeros, name=f"dense{layer}")(x))
        x = at_least_float32(x)
        logits = Pointwise(1 + self.num_classes, _normal(0.01), _zeros, name="classes")(x)
        offsets = Pointwise(4 * self.num_classes, _normal(0.001), _zeros, name="offsets")(x)
        return logits, offsets.reshape(*x.shape[:2], -1, 4)


class MaskHead(nn.Module):
    num_classes: int
    depth: int = 4

    @nn.compact
    def __call__(self, regions: Array, labels: Array) -> Array:
        """Logits [B, N, 2 * bins, 2 * bins], for each region's own class alone."""
        batch, count, bins, _, width = regions.shape

        def activated(name: str, x: Array) -> Array:
            return biased_relu((x,), self.param(f"{name}_bias", _zeros, (width,), jnp.float32))

        x = lax.collapse(regions, 0, 2)
        for name in (f"conv{layer}" for layer in range(self.depth)):
            x = activated(name, Conv(width, _CONV_INIT, name=name)(x))
        # A 2x2 transposed convolution: each cell gives the four that lie on it.
        x = Pointwise(4 * width, _CONV_INIT, name="upsample")(x)
        x = activated("upsample", x.reshape(len(x), -1, width))
        kernel = self.param("kernel", _normal(0.001), (self.num_classes, width), jnp.float32)
        bias = self.param("bias", _zeros, (self.num_classes,), jnp.float32)
        y = jnp.einsum("rpc,rc->rp", at_least_float32(x), kernel[labels.ravel()])
        y = y.reshape(batch, count, bins, bins, 2, 2).swapaxes(3, 4)
        return y.reshape(batch, count, 2 * bins, 2 * bins) + bias[labels][..., None, None]
