"""The neck of MRFPN. With `skip="same"` and `cam=False` it is EfficientDet's."""

from typing import Literal

import flax.linen as nn
from jax import Array

from mrfpn_jax.models.layers import BatchNorm, Norm, Pyramid
from mrfpn_jax.models.necks.bifpn import BiFPN, Fusion, Projection
from mrfpn_jax.models.necks.cam import (
    CHANNEL_WEIGHTS,
    Pooling,
    allocate_channels,
    balanced_map,
    channel_weights,
)
from mrfpn_jax.ops.padding import Padding
from mrfpn_jax.ops.resize import halve


class MRFPN(nn.Module):
    """Levels 3 to 5 of any width, to levels 3 to 7 of `width` channels."""

    width: int
    cells: int
    skip: str = "coarser"
    fusion: Fusion = "weighted"
    cam: bool = True
    pooling: Pooling = "avg+max"
    residual_from: Literal["backbone", "neck"] = "backbone"
    padding: Padding = "same"
    norm: Norm = BatchNorm

    @nn.compact
    def __call__(self, pyramid: Pyramid, train: bool = False) -> Pyramid:
        def project(level: int, name: str) -> Array:
            return Projection(self.width, self.norm, name=name)(pyramid[level], train)

        # A BiFPN on its own projects once per edge. CAM needs one N per level.
        shared = self.cam or not self.cells
        inputs = {n: project(n, f"lateral{n}") if shared else pyramid[n] for n in (3, 4, 5)}
        inputs[6] = halve(project(5, "lateral6"), self.padding)
        inputs[7] = halve(inputs[6], self.padding)
        fused = BiFPN(
            self.width, self.cells, self.skip, self.fusion, self.padding, self.norm, name="bifpn"
        )(inputs, train)
        if not self.cam:
            return fused
        wants_weights = self.is_mutable_collection(CHANNEL_WEIGHTS) and not self.is_initializing()
        if wants_weights and self.pooling != "none":
            self.sow(CHANNEL_WEIGHTS, "cam", channel_weights(balanced_map(fused), self.pooling))
        residual = inputs if self.residual_from == "backbone" else fused
        return allocate_channels(fused, residual, self.pooling)
