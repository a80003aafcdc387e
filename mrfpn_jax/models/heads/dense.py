"""The class and box towers of RetinaNet, FCOS and ATSS."""

import flax.linen as nn
import numpy as np

from mrfpn_jax.models.heads.outputs import OUTPUT_INITS, widened
from mrfpn_jax.models.layers import Conv, GroupNorm, Pyramid

_INIT = nn.initializers.normal(0.01)


class DenseHead(nn.Module):
    """`outputs` values at each cell, from 3x3 convolutions that all levels share."""

    outputs: int
    depth: int = 4
    initial_output: float | tuple[float, ...] = 0.0
    group_norm: bool = True
    output_init: str = "small"

    @nn.compact
    def __call__(self, pyramid: Pyramid, train: bool = False) -> Pyramid:
        width = next(iter(pyramid.values())).shape[-1]
        for layer in range(self.depth):
            conv = Conv(width, _INIT, nn.initializers.zeros, name=f"conv{layer}")
            activation = GroupNorm(nn.relu, name=f"norm{layer}") if self.group_norm else nn.relu
            pyramid = {level: activation(conv(x)) for level, x in pyramid.items()}
        bias_init = nn.initializers.constant(np.array(self.initial_output))
        conv = Conv(self.outputs, OUTPUT_INITS[self.output_init], bias_init, name="output")
        return {level: conv(widened(x, train)) for level, x in pyramid.items()}
