"""The detectors that predict centerness: FCOS (Tian et al., 2019) and ATSS (Zhang et al., 2020).

Their box tower has five outputs: four for the box, then the logit of centerness.
"""

import math
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from mrfpn_jax.models.detectors.one_stage import OneStage, Targets
from mrfpn_jax.models.layers import Pyramid
from mrfpn_jax.ops import boxes as box_ops
from mrfpn_jax.ops.losses import binary_cross_entropy
from mrfpn_jax.ops.matching import Levels, Rule, by_range, by_statistics

_MAX_LOG_DISTANCE = math.log(2**15)
_FINEST_LEVEL, _FIRST_REACH = 3, 2.0  # an untrained FCOS box reaches this many strides
_FIRST_LOG_REACH = math.log(_FIRST_REACH * 2**_FINEST_LEVEL)
_IS_BOX = np.arange(5) < 4


class LevelScales(nn.Module):
    """A learned factor on each level's box outputs, since the levels share the tower."""

    growth: float = 0.0  # of the first factors, with each level

    @nn.compact
    def __call__(self, outputs: Pyramid) -> Pyramid:
        first = 1 + self.growth * (np.array(list(outputs), np.float32) - _FINEST_LEVEL)
        scales = self.param("scale", lambda _: jnp.asarray(first))
        return {
            level: x * jnp.where(_IS_BOX, scale, 1)
            for scale, (level, x) in zip(scales, outputs.items(), strict=True)
        }


class Centred(OneStage):
    def setup(self) -> None:
        super().setup()
        self.level_scales = LevelScales(self.scale_growth)

    def __call__(self, images: Array, train: bool = False) -> tuple[Pyramid, Pyramid]:
        logits, outputs = super().__call__(images, train)
        return logits, outputs if self.like_torchvision else self.level_scales(outputs)

    @property
    def box_outputs(self) -> int:
        return len(_IS_BOX)

    @property
    def scale_growth(self) -> float:
        return 0.0

    def scores(self, logits: Array, outputs: Array) -> Array:
        confidence, centerness = nn.sigmoid(logits), nn.sigmoid(outputs[:, 4:])
        if self.like_torchvision:
            return self.cut(jnp.sqrt(confidence * centerness))
        return jnp.sqrt(self.cut(confidence) * centerness)

    def losses(
        self, logits: list[Array], outputs: Array, anchors: Array, targets: Targets, present: Array
    ) -> dict[str, Array]:
        positive = targets.match.positive
        centerness = positive * box_ops.centerness(box_ops.centres(anchors), targets.boxes)
        weights = positive if self.like_torchvision else centerness
        counted = jnp.broadcast_to(present[:, None], positive.shape)
        positives = self.divisor("positives", positive.sum(), 1)
        box_errors = weights * self.box_errors(outputs, anchors, targets)
        centerness_errors = positive * binary_cross_entropy(outputs[..., 4], centerness)
        return {
            "class_loss": self.class_errors(logits, targets.labels, counted).sum() / positives,
            "box_loss": box_errors.sum() / self.divisor("box_weights", weights.sum(), 1e-6),
            "centerness_loss": centerness_errors.sum() / positives,
        }


class FCOS(Centred):
    """Its one anchor at each cell is the cell itself, so an anchor's side is the stride."""

    centre_radius: float = 0.0
    distances: Literal["exp", "relu"] = "exp"

    @property
    def first_box_outputs(self) -> tuple[float, ...]:
        """From 0, exp would start every box at two pixels, and a short run never catches up."""
        return (_FIRST_LOG_REACH if self.distances == "exp" else _FIRST_REACH,) * 4 + (0.0,)

    @property
    def scale_growth(self) -> float:
        return math.log(2) / _FIRST_LOG_REACH if self.distances == "exp" else 0.0

    def rule(self, levels: Levels) -> Rule:
        return by_range(levels, self.centre_radius, open_ranges=self.like_torchvision)

    def decode(self, outputs: Array, anchors: Array) -> Array:
        if self.distances == "exp":
            reach = box_ops.capped_exp(outputs[..., :4], _MAX_LOG_DISTANCE)
        else:
            reach = nn.relu(outputs[..., :4]) * (anchors[..., 2:3] - anchors[..., :1])
        points = box_ops.centres(anchors)
        return jnp.concatenate([points - reach[..., :2], points + reach[..., 2:]], -1)


class ATSS(Centred):
    def rule(self, levels: Levels) -> Rule:
        return by_statistics(levels)

    def decode(self, outputs: Array, anchors: Array) -> Array:
        return box_ops.decode(outputs[..., :4] / box_ops.OFFSET_WEIGHTS, anchors)
