"""What backbones share: which levels they give, and which layers are frozen."""

import re
from functools import partial

import flax.linen as nn
from jax import Array, lax

from mrfpn_jax.models.layers import BatchNorm, Norm


class Backbone(nn.Module, kw_only=True):
    """Its layers are named stem... and stageN..., and each norm's name ends in "norm"."""

    levels: tuple[int, ...] = (3, 4, 5)
    norm: Norm = BatchNorm
    freeze_bn: bool = False
    frozen_stages: int = 0  # every layer up to this level; the stem is level 1
    remat: bool = False  # the backward pass runs each block again

    @nn.nowrap
    def level_of(self, stage: int) -> int:
        raise NotImplementedError

    @nn.nowrap
    def is_frozen(self, path: tuple[str, ...]) -> bool:
        stage = re.match(r"stage(\d)", path[0])
        level = self.level_of(int(stage[1])) if stage else 1
        return level <= self.frozen_stages or (self.freeze_bn and path[-2].endswith("norm"))

    @nn.nowrap
    def norm_at(self, level: int) -> Norm:
        return partial(self.norm, frozen=self.freeze_bn or level <= self.frozen_stages)

    @nn.nowrap
    def leaving(self, level: int, x: Array) -> Array:
        """The backward pass ends where the frozen layers begin."""
        return lax.stop_gradient(x) if level <= self.frozen_stages else x
