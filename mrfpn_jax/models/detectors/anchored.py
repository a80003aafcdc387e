"""The detectors that match anchors by IoU: RetinaNet (Lin et al., 2017) and EfficientDet."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from mrfpn_jax.models.detectors.one_stage import OneStage, Targets
from mrfpn_jax.ops.matching import Levels, Rule, by_overlap, joined

_POSITIVE_IOU, _IGNORED_IOU = 0.5, 0.4


class RetinaNet(OneStage):
    def rule(self, levels: Levels) -> Rule:
        return by_overlap(joined(levels), _POSITIVE_IOU, "ties")

    def losses(
        self, logits: list[Array], outputs: Array, anchors: Array, targets: Targets, present: Array
    ) -> dict[str, Array]:
        _, positive, overlap = targets.match
        counted = present[:, None] & (positive | (overlap < _IGNORED_IOU))
        if self.like_torchvision:  # each image by its own count
            divisor = jnp.maximum(positive.sum(1), 1) * self.divisor("images", present.sum(), 1)
        else:
            divisor = self.divisor("positives", positive.sum(), 1)
        return {
            "class_loss": (self.class_errors(logits, targets.labels, counted) / divisor).sum(),
            "box_loss": (self.box_errors(outputs, anchors, targets).sum(1) / divisor).sum(),
        }


class EfficientDet(OneStage):
    """MRFPN has this head too."""

    candidates: int = 5000

    pools_levels: ClassVar[bool] = True

    def rule(self, levels: Levels) -> Rule:
        return by_overlap(joined(levels), _POSITIVE_IOU, "first")

    def losses(
        self, logits: list[Array], outputs: Array, anchors: Array, targets: Targets, present: Array
    ) -> dict[str, Array]:
        counted = jnp.broadcast_to(present[:, None], targets.labels.shape)
        divisor = self.divisor("positives", targets.match.positive.sum(), plus=1)
        return {
            "class_loss": self.class_errors(logits, targets.labels, counted).sum() / divisor,
            "box_loss": self.box_errors(outputs, anchors, targets).sum() / divisor,
        }
