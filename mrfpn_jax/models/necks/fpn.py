"""FPN (Lin et al., 2017). With `mgconv` and `attention` it is MGFPN."""

from functools import partial
from typing import Literal

import flax.linen as nn
from jax import Array

from mrfpn_jax.models.layers import Conv, Pyramid
from mrfpn_jax.models.necks.mgfpn import INIT, AttentionGroups, ContextualAttention, MGConv
from mrfpn_jax.ops.resize import resize


class FPN(nn.Module):
    """Levels up to 5 of any width, to those and levels 6 and 7, of `width` channels."""

    width: int = 256
    mgconv: bool = False
    mgconv_groups: tuple[int, ...] = (1, 4, 8, 16)
    attention: Literal["none", "add", "gate"] = "none"
    attention_groups: AttentionGroups = 64
    extra_from: Literal["backbone", "neck"] = "neck"

    @nn.compact
    def __call__(self, pyramid: Pyramid, train: bool = False) -> Pyramid:
        conv = partial(Conv, self.width, INIT, nn.initializers.zeros)
        outputs, above = {}, None
        for level in sorted(pyramid, reverse=True):
            x = self._lateral(level, pyramid[level])
            above = x if above is None else x + resize(above, x.shape[1:3])
            outputs[level] = conv(name=f"output{level}")(above)
        top = (pyramid if self.extra_from == "backbone" else outputs)[5]
        outputs[6] = conv(stride=2, name="output6")(top)
        outputs[7] = conv(stride=2, name="output7")(nn.relu(outputs[6]))
        return dict(sorted(outputs.items()))

    @nn.nowrap
    def _lateral(self, level: int, x: Array) -> Array:
        if self.mgconv:
            y = MGConv(self.width, self.mgconv_groups, name=f"lateral{level}")(x)
        else:
            y = Conv(self.width, INIT, nn.initializers.zeros, size=1, name=f"lateral{level}")(x)
        if self.attention == "none":
            return y
        context = ContextualAttention(self.width, self.attention_groups, name=f"attention{level}")(
            x
        )
        return y + context if self.attention == "add" else y * nn.sigmoid(context)
