"""What all our detectors share: a backbone and a neck, anchors, a box loss and the last NMS."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mrfpn_jax.models.backbones.base import Backbone
from mrfpn_jax.models.detectors.base import Detector
from mrfpn_jax.models.layers import Pyramid, recomputing
from mrfpn_jax.ops import boxes as box_ops
from mrfpn_jax.ops.anchors import Anchors
from mrfpn_jax.ops.losses import huber_loss
from mrfpn_jax.ops.matching import Levels
from mrfpn_jax.ops.nms import Suppression, nms
from mrfpn_jax.structures import Detections

_HUBER_DELTA, _SMOOTH_L1_BETA = 0.1, 1 / 9
_CANDIDATES_PER_DETECTION = 10


class Pyramidal(Detector):
    backbone: Backbone
    neck: nn.Module
    num_classes: int
    anchors: Anchors = Anchors()
    box_loss: str = "l1"
    box_weight: float = 1.0
    like_torchvision: bool = False
    freeze: str = "none"  # or the parts that keep their weights and statistics: "backbone+neck"
    nms: Suppression = "hard"
    nms_iou: float = 0.5
    min_score: float = 0.05
    max_detections: int = 100
    candidates: int = 1000  # for NMS, from each set that sends some

    @nn.nowrap
    def is_frozen(self, path: tuple[str, ...]) -> bool:
        is_whole = path[0] in self.freeze.split("+")
        return is_whole or (path[0] == "backbone" and self.backbone.is_frozen(path[1:]))

    @nn.nowrap
    def features(self, images: Array, train: bool) -> Pyramid:
        maps = self.backbone(images, train and "backbone" not in self.freeze)
        pyramid = recomputing(self.neck, train and "neck" not in self.freeze, self.backbone.remat)(
            maps
        )
        # A user's neck may give any order, and flax's own layers widen bfloat16.
        return {level: pyramid[level].astype(images.dtype) for level in sorted(pyramid)}

    @nn.nowrap
    def anchors_on(self, images: Array, maps: Pyramid) -> Levels:
        grids = {level: x.shape[1:3] for level, x in maps.items()}
        return self.anchors.by_level(images.shape[1:3], grids)

    @nn.nowrap
    def box_errors_of(self, offset_errors: Array, predicted: Array, boxes: Array) -> Array:
        """Each box's `box_loss`, times `box_weight`. XLA drops the arguments that it leaves out."""
        if self.box_loss == "l1":
            errors = abs(offset_errors).sum(-1)
        elif self.box_loss == "smooth_l1":
            errors = huber_loss(offset_errors, _SMOOTH_L1_BETA).sum(-1) / _SMOOTH_L1_BETA
        elif self.box_loss == "huber":
            errors = huber_loss(offset_errors, _HUBER_DELTA).mean(-1)
        elif self.box_loss == "giou":
            errors = 1 - box_ops.generalized_iou(predicted, boxes)
        else:
            errors = -jnp.log(box_ops.iou(predicted, boxes, 1))
        return self.box_weight * errors

    @property
    def candidate_count(self) -> int:
        return max(self.candidates, self.usual_candidates)

    @property
    def usual_candidates(self) -> int:
        """As many as usually hold all the detections."""
        return _CANDIDATES_PER_DETECTION * self.max_detections

    @nn.nowrap
    def cut(self, scores: Array) -> Array:
        return jnp.where(scores > self.min_score, scores, 0)

    @nn.nowrap
    def best_of(self, boxes: Array, scores: Array, labels: Array, size: Array) -> Detections:
        """One image's detections, from its candidates."""
        boxes, scores = inside(boxes, scores, size)
        kept, scores = nms(boxes, scores, labels, self.max_detections, self.nms, self.nms_iou)
        floor = self.min_score if self.nms == "soft" else 0
        return Detections(boxes[kept], scores, labels[kept], scores > floor)


def inside(boxes: Array, scores: Array, size: Array) -> tuple[Array, Array]:
    """Clipped to the picture. A box that lay wholly in the padding is then empty, and scores 0."""
    boxes = box_ops.clip(boxes, size)
    return boxes, jnp.where(box_ops.area(boxes) > 0, scores, 0)
