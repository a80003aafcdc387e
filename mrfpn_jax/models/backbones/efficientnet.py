"""EfficientNet B0 to B6 (Tan and Le, 2019), and MobileNetV2 (Sandler et al., 2018), its base."""

import math
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from mrfpn_jax.models.backbones.base import Backbone
from mrfpn_jax.models.layers import (
    Conv,
    Depthwise,
    Norm,
    Pointwise,
    Pyramid,
    channel_gate,
    recomputing,
    scaled_init,
)
from mrfpn_jax.ops.activations import swish
from mrfpn_jax.ops.normalization import Activation
from mrfpn_jax.ops.padding import Padding

# Multipliers of (width, depth).
SCALING = {
    "efficientnet_b0": (1.0, 1.0),
    "efficientnet_b1": (1.0, 1.1),
    "efficientnet_b2": (1.1, 1.2),
    "efficientnet_b3": (1.2, 1.4),
    "efficientnet_b4": (1.4, 1.8),
    "efficientnet_b5": (1.6, 2.2),
    "efficientnet_b6": (1.8, 2.6),
}


class _Stage(NamedTuple):
    blocks: int
    features: int
    size: int
    stride: int
    expansion: int


_STAGES = (
    _Stage(1, 16, 3, 1, 1),
    _Stage(2, 24, 3, 2, 6),
    _Stage(2, 40, 5, 2, 6),
    _Stage(3, 80, 3, 2, 6),
    _Stage(3, 112, 5, 1, 6),
    _Stage(4, 192, 5, 2, 6),
    _Stage(1, 320, 3, 1, 6),
)
_MOBILENET_STAGES = (
    _Stage(1, 16, 3, 1, 1),
    _Stage(2, 24, 3, 2, 6),
    _Stage(3, 32, 3, 2, 6),
    _Stage(4, 64, 3, 2, 6),
    _Stage(3, 96, 3, 1, 6),
    _Stage(3, 160, 3, 2, 6),
    _Stage(1, 320, 3, 1, 6),
)
_INIT = scaled_init(2.0, "fan_out", "normal")
_DEPTHWISE_INIT = scaled_init(2.0, "fan_out", "normal", depthwise=True)


def _round_channels(channels: float) -> int:
    """The nearest multiple of 8 that loses at most a tenth."""
    rounded = max(8, int(channels + 4) // 8 * 8)
    return rounded + 8 if rounded < 0.9 * channels else rounded


class MBConv(nn.Module):
    """An inverted residual block, with squeeze-and-excitation if `gated`."""

    stage: _Stage
    padding: Padding
    norm: Norm
    activation: Activation
    gated: bool

    @nn.compact
    def __call__(self, x: Array, train: bool, branch_gain: Array | None) -> Array:
        stage, channels = self.stage, x.shape[-1]
        y = x
        if stage.expansion > 1:
            kernel = Pointwise(channels * stage.expansion, _INIT, name="expand").kernel_for(x)
            norm = self.norm(activation=self.activation, name="expand_norm")
            y = norm.of_product(x, kernel, train)
        y = Depthwise(_DEPTHWISE_INIT, stage.size, stage.stride, self.padding, name="depthwise")(y)
        y = self.norm(activation=self.activation, name="depthwise_norm")(y, train)
        gate = channel_gate(y, channels // 4, self.activation, _INIT) if self.gated else None
        y = Pointwise(stage.features, _INIT, name="project")(y, gate)
        y = self.norm(name="project_norm")(y, train)
        if stage.stride > 1 or channels != stage.features:
            return y
        if branch_gain is not None:
            y *= branch_gain[:, None, None, None].astype(y.dtype)
        return x + y


class EfficientNet(Backbone):
    """Training with `stochastic_depth` needs a "dropout" random key."""

    width: float = 1.0
    depth: float = 1.0
    padding: Padding = "same"
    stochastic_depth: float = 0.0
    activation: Activation = swish

    stages: ClassVar[tuple[_Stage, ...]] = _STAGES
    gated: ClassVar[bool] = True

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Pyramid:
        stem = Conv(
            _round_channels(32 * self.width), _INIT, stride=2, padding=self.padding, name="stem"
        )
        x = stem(images)
        x = self.norm_at(1)(activation=self.activation, name="stem_norm")(x, train)
        x = self.leaving(1, x)

        depths = [math.ceil(stage.blocks * self.depth) for stage in self.stages]
        gains, pyramid = iter(self._branch_gains(sum(depths), len(images), train)), {}
        for index, (stage, blocks) in enumerate(zip(self.stages, depths, strict=True)):
            level = self.level_of(index)
            stage = stage._replace(features=_round_channels(stage.features * self.width))
            for block in range(blocks):
                settings = self.padding, self.norm_at(level), self.activation, self.gated
                layer = MBConv(stage, *settings, name=f"stage{index}_block{block}")
                x = recomputing(layer, train, self.remat)(x, next(gains))
                stage = stage._replace(stride=1)
            pyramid[level] = x = self.leaving(level, x)
        return {level: pyramid[level] for level in self.levels}

    @nn.nowrap
    def level_of(self, stage: int) -> int:
        return 1 + sum(earlier.stride // 2 for earlier in self.stages[: stage + 1])

    def _branch_gains(self, blocks: int, batch: int, train: bool) -> list[Array | None]:
        """Stochastic depth: block i of n is dropped, per image, with probability rate * i / n."""
        if not (train and self.stochastic_depth):
            return [None] * blocks
        survival = 1 - self.stochastic_depth * jnp.arange(blocks)[:, None] / blocks
        kept = jax.random.bernoulli(self.make_rng("dropout"), survival, (blocks, batch))
        return list(kept / survival)


class MobileNetV2(EfficientNet):
    padding: Padding = "symmetric"
    activation: Activation = nn.relu6

    stages: ClassVar[tuple[_Stage, ...]] = _MOBILENET_STAGES
    gated: ClassVar[bool] = False
