"""ResNet (He et al., 2016) and ResNeXt (Xie et al., 2017), with the stride in the 3x3."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mrfpn_jax.models.backbones.base import Backbone
from mrfpn_jax.models.layers import BatchNorm, Conv, Norm, Pyramid, recomputing, scaled_init
from mrfpn_jax.ops.activations import biased_relu
from mrfpn_jax.ops.resize import halve

# Blocks in each stage; then groups, and the first stage's width of a group (0: no bottleneck).
LAYOUTS = {
    "resnet18": ((2, 2, 2, 2), 1, 0),
    "resnet50": ((3, 4, 6, 3), 1, 64),
    "resnet101": ((3, 4, 23, 3), 1, 64),
    "resnext101_32x8d": ((3, 4, 23, 3), 32, 8),
    "resnext101_64x4d": ((3, 4, 23, 3), 64, 4),
}
_STEM_WIDTH, _EXPANSION = 64, 4
_INIT = scaled_init(2.0, "fan_out", "normal")


def _normalised(conv: Conv, norm: BatchNorm, x: Array, train: bool) -> tuple[Array, Array]:
    """norm(conv(x)), as a map and an offset to add. Stored statistics fold into the kernel."""
    if train and not norm.frozen:
        return norm(conv(x), train), jnp.zeros(conv.features, jnp.float32)
    gain, offset = norm.affine(conv.features)
    return conv(x, gain), offset


class Block(nn.Module):
    """Two 3x3 convolutions; or with an `inner` width, a 3x3 between two 1x1."""

    features: int
    inner: int
    groups: int
    stride: int
    norm: Norm

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        def layer(name: str, x: Array, features: int, **settings: Any) -> tuple[Array, Array]:
            conv = Conv(features, _INIT, name=name, **settings)
            return _normalised(conv, self.norm(name=f"{name}_norm"), x, train)

        def activated(y: Array, offset: Array) -> Array:
            return biased_relu((y,), offset)

        if self.inner:
            y = activated(*layer("conv1", x, self.inner, size=1))
            y = activated(*layer("conv2", y, self.inner, stride=self.stride, groups=self.groups))
            y, offset = layer("conv3", y, self.features, size=1)
        else:
            y = activated(*layer("conv1", x, self.features, stride=self.stride))
            y, offset = layer("conv2", y, self.features)
        if x.shape[-1] != self.features or self.stride > 1:
            x, own_offset = layer("shortcut", x, self.features, size=1, stride=self.stride)
            offset += own_offset
        return biased_relu((x, y), offset)


class ResNet(Backbone):
    blocks: tuple[int, ...] = (3, 4, 6, 3)
    groups: int = 1
    group_width: int = 64
    norm: Norm = partial(BatchNorm, epsilon=1e-5)

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Pyramid:
        stem = Conv(_STEM_WIDTH, _INIT, size=7, stride=2, name="stem")
        x, offset = _normalised(stem, self.norm_at(1)(name="stem_norm"), images, train)
        # The pool may come first, and leaves the activation a quarter of the pixels.
        x, pyramid = self.leaving(1, biased_relu((halve(x, "symmetric"),), offset)), {}
        for stage, blocks in enumerate(self.blocks):
            level, inner = self.level_of(stage), self.groups * self.group_width << stage
            features = _STEM_WIDTH * (_EXPANSION if inner else 1) << stage
            for block in range(blocks):
                stride, name = 2 if stage and not block else 1, f"stage{stage}_block{block}"
                layer = Block(features, inner, self.groups, stride, self.norm_at(level), name=name)
                x = recomputing(layer, train, self.remat)(x)
            pyramid[level] = x = self.leaving(level, x)
        return {level: pyramid[level] for level in self.levels}

    @nn.nowrap
    def level_of(self, stage: int) -> int:
        return stage + 2
