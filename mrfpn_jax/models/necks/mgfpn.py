"""MGFPN's two modules: mixed group convolution, and contextual attention."""

import math
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mrfpn_jax.models.layers import Conv, Pointwise, channel_gate, scaled_init
from mrfpn_jax.ops.convolution import mixed_convolve

INIT = scaled_init(1.0, "fan_in", "uniform")
_SIZES = (3, 5, 7, 9)
_REDUCTION = 16
AttentionGroups = int | Literal["unfixed"]


class MixedConv(nn.Module):
    """One convolution for each kernel size, over the whole input, with a quarter of the outputs."""

    features: int
    groups: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels, kernels = x.shape[-1], []
        for index, (size, groups) in enumerate(zip(_SIZES, self.groups, strict=True)):
            outputs = len(range(index, self.features, len(_SIZES)))
            shape = (size, size, channels // math.gcd(groups, channels, outputs), outputs)
            kernels.append(self.param(f"kernel{size}", INIT, shape, jnp.float32).astype(x.dtype))
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        return mixed_convolve(x, kernels) + bias.astype(x.dtype)


class MGConv(nn.Module):
    """Kernels of 3, 5, 7 and 9 in `groups`, then squeeze-and-excitation."""

    features: int = 256
    groups: tuple[int, ...] = (1, 4, 8, 16)

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = MixedConv(self.features, self.groups, name="mixed")(x)
        gate = channel_gate(y, max(self.features // _REDUCTION, 1), nn.relu, INIT)
        return y * gate[:, None, None].astype(y.dtype)


class ContextualAttention(nn.Module):
    """A grouped 3x3, then a 1x1. "unfixed" groups make the 3x3 depthwise."""

    features: int = 256
    groups: AttentionGroups = 64

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = groups = x.shape[-1]
        if self.groups != "unfixed":
            width, groups = self.features, math.gcd(self.groups, width, self.features)
        y = Conv(width, INIT, groups=groups, name="grouped")(x)
        return Pointwise(self.features, INIT, nn.initializers.zeros, name="pointwise")(y)
