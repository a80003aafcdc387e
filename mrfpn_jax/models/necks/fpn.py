"""FPN (Lin et al., 2017). With `mgconv` and `attention` it is MGFPN."""

from functools import partial
from typing import Literal

import flax.linen as nn
from jax import Array

from mrfpn_jax.models.layers import Conv, Pyramid
from mrfpn_jax.models.necks.mgfpn import INIT, AttentionGroups, ContextualAttention, MGConv
from mrfpn_jax.ops.resize import resize


class FPN(nn.Module):
    """Levels up to 5 of any width, to those and the extra ones above, of `width` channels."""

    width: int = 256
    mgconv: bool = False
    mgconv_groups: tuple[int, ...] = (1, 4, 8, 16)
    attention: Literal["none", "add", "gate"] = "none"
    attention_groups: AttentionGroups = 64
    extra_from: Literal["backbone", "neck", "subsample"] = "neck"
    # The FPN paper's ablations.
    top_down: bool = True
    laterals: bool = True
    level: int | None = None

    @nn.compact
    def __call__(self, pyramid: Pyramid, train: bool = False) -> Pyramid:
        conv = partial(Conv, self.width, INIT, nn.initializers.zeros)
        wanted = [self.level] if self.level else sorted(pyramid)
        sums: dict[int, Array] = {}
        for level in reversed(range(wanted[0], 6) if self.top_down else wanted):
            x = pyramid[level]
            if not (self.top_down and sums):
                sums[level] = self._lateral(level, x)
                continue
            sums[level] = resize(sums[level + 1], x.shape[1:3])
            if self.laterals:
                sums[level] += self._lateral(level, x)
        outputs = {level: conv(name=f"output{level}")(sums[level]) for level in wanted}
        if self.level:
            return outputs
        if self.extra_from == "subsample":
            return outputs | {6: outputs[5][:, ::2, ::2]}
        top = (pyramid if self.extra_from == "backbone" else outputs)[5]
        outputs[6] = conv(stride=2, name="output6")(top)
        return outputs | {7: conv(stride=2, name="output7")(nn.relu(outputs[6]))}

    @nn.nowrap
    def _lateral(self, level: int, x: Array) -> Array:
        if self.mgconv:
            y = MGConv(self.width, self.mgconv_groups, name=f"lateral{level}")(x)
        else:
            y = Conv(self.width, INIT, nn.initializers.zeros, size=1, name=f"lateral{level}")(x)
        if self.attention == "none":
            return y
        name = f"attention{level}"
        context = ContextualAttention(self.width, self.attention_groups, name=name)(x)
        return y + context if self.attention == "add" else y * nn.sigmoid(context)
