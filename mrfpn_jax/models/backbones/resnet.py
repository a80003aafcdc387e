"""ResNet (He et al., 2016) and ResNeXt (Xie et al., 2017), with the stride in the 3x3."""

from functools import partial

import flax.linen as nn
from jax import Array

from mrfpn_jax.models.backbones.base import Backbone
from mrfpn_jax.models.layers import BatchNorm, Conv, Norm, Pointwise, Pyramid, scaled_init
from mrfpn_jax.ops.resize import halve, subsample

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


class Block(nn.Module):
    """Two 3x3 convolutions; or with an `inner` width, a 3x3 between two 1x1."""

    features: int
    inner: int
    groups: int
    stride: int
    norm: Norm

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        if self.inner:
            layers = [
                Pointwise(self.inner, _INIT, name="conv1"),
                Conv(self.inner, _INIT, stride=self.stride, groups=self.groups, name="conv2"),
                Pointwise(self.features, _INIT, name="conv3"),
            ]
        else:
            layers = [
                Conv(self.features, _INIT, stride=self.stride, name="conv1"),
                Conv(self.features, _INIT, name="conv2"),
            ]
        y = x
        for layer in layers[:-1]:
            y = self.norm(activation=nn.relu, name=f"{layer.name}_norm")(layer(y), train)
        y = self.norm(name=f"{layers[-1].name}_norm")(layers[-1](y), train)
        if x.shape[-1] != self.features or self.stride > 1:
            x = Pointwise(self.features, _INIT, name="shortcut")(subsample(x, self.stride))
            x = self.norm(name="shortcut_norm")(x, train)
        return nn.relu(x + y)


class ResNet(Backbone):
    blocks: tuple[int, ...] = (3, 4, 6, 3)
    groups: int = 1
    group_width: int = 64
    norm: Norm = partial(BatchNorm, epsilon=1e-5)

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Pyramid:
        x = Conv(_STEM_WIDTH, _INIT, size=7, stride=2, name="stem")(images)
        x = self.norm_at(1)(activation=nn.relu, name="stem_norm")(x, train)
        x, pyramid = halve(self.leaving(1, x), "symmetric"), {}
        for stage, blocks in enumerate(self.blocks):
            level, inner = self.level_of(stage), self.groups * self.group_width << stage
            features = _STEM_WIDTH * (_EXPANSION if inner else 1) << stage
            for block in range(blocks):
                stride, name = 2 if stage and not block else 1, f"stage{stage}_block{block}"
                layer = Block(features, inner, self.groups, stride, self.norm_at(level), name=name)
                x = layer(x, train)
            pyramid[level] = x = self.leaving(level, x)
        return {level: pyramid[level] for level in self.levels}

    @nn.nowrap
    def level_of(self, stage: int) -> int:
        return stage + 2
