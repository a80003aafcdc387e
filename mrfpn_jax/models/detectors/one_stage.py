"""What EfficientDet, RetinaNet, FCOS and ATSS share: two towers, the focal loss and NMS."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from mrfpn_jax.models.backbones.base import Backbone
from mrfpn_jax.models.detectors.base import Detector
from mrfpn_jax.models.heads.dense import DenseHead
from mrfpn_jax.models.layers import Pyramid
from mrfpn_jax.ops import boxes as box_ops
from mrfpn_jax.ops.anchors import Anchors
from mrfpn_jax.ops.losses import focal_loss, huber_loss
from mrfpn_jax.ops.matching import Levels, Match, Rule, joined, match
from mrfpn_jax.ops.nms import Suppression, nms, top_pairs
from mrfpn_jax.ops.normalization import at_least_float32
from mrfpn_jax.structures import Batch, Detections

_CLASS_PRIOR = 0.01
_HUBER_DELTA = 0.1
_CANDIDATES_PER_DETECTION = 10


class Targets(NamedTuple):
    """Each anchor's [B, A]. A negative one has the label -1, and itself for a box."""

    match: Match
    labels: Array
    boxes: Array


class OneStage(Detector):
    """A subclass gives the matching rule and the losses, and may decode in its own way."""

    backbone: Backbone
    neck: nn.Module
    num_classes: int
    tower: Callable[..., nn.Module] = DenseHead
    anchors: Anchors = Anchors()
    focal_alpha: float = 0.25
    focal_gamma: float = 2.0
    box_loss: str = "l1"
    box_weight: float = 1.0
    like_torchvision: bool = False
    nms: Suppression = "hard"
    nms_iou: float = 0.5
    min_score: float = 0.05
    max_detections: int = 100
    candidates: int = 1000  # for NMS, from each of `pools`

    def setup(self) -> None:
        count, prior = self.anchors.per_cell, -math.log(1 / _CLASS_PRIOR - 1)
        self.class_head = self.tower(count * self.num_classes, initial_output=prior)
        self.box_head = self.tower(count * self.box_outputs)

    def __call__(self, images: Array, train: bool = False) -> tuple[Pyramid, Pyramid]:
        """The class and box towers' outputs at every level, for normalised images."""
        pyramid = self.neck(self.backbone(images, train), train)
        # A user's neck may give any order, and flax's own layers widen bfloat16.
        pyramid = {level: pyramid[level].astype(images.dtype) for level in sorted(pyramid)}
        return self.class_head(pyramid, train), self.box_head(pyramid, train)

    @property
    def box_outputs(self) -> int:
        return 4

    @nn.nowrap
    def is_frozen(self, path: tuple[str, ...]) -> bool:
        return path[0] == "backbone" and self.backbone.is_frozen(path[1:])

    def rule(self, levels: Levels) -> Rule:
        raise NotImplementedError

    def losses(
        self, logits: list[Array], outputs: Array, anchors: Array, targets: Targets, present: Array
    ) -> dict[str, Array]:
        raise NotImplementedError

    def decode(self, outputs: Array, anchors: Array) -> Array:
        return box_ops.decode(outputs, anchors)

    def scores(self, logits: Array, outputs: Array) -> Array:
        """0 where a detection is too weak to keep."""
        return self.cut(nn.sigmoid(logits))

    def pools(self, levels: list[Array]) -> list[Array]:
        """The sets of anchors that each send their best candidates to NMS."""
        return levels

    def loss(self, batch: Batch) -> dict[str, Array]:
        logits, outputs = self(self.normalized(batch.images, batch.sizes), train=True)
        levels = self._anchors(batch.images, logits)
        anchors = joined(levels)
        found = match(self.rule(levels), len(anchors), batch.boxes, batch.valid)
        labels = jnp.take_along_axis(batch.labels, found.slot, 1)
        boxes = jnp.take_along_axis(batch.boxes, found.slot[..., None], 1)
        targets = Targets(
            found,
            jnp.where(found.positive, labels, -1),
            jnp.where(found.positive[..., None], boxes, anchors),
        )
        return self.losses(
            _flattened(logits, self.num_classes),
            jnp.concatenate(_flattened(outputs, self.box_outputs), 1),
            anchors,
            targets,
            batch.present,
        )

    def class_errors(self, logits: list[Array], labels: Array, counted: Array) -> Array:
        """[B] the focal loss, summed over the anchors that are `counted` [B, A]."""
        total, start = jnp.zeros(len(labels)), 0
        # Level by level: joining the logits would copy the largest array of the step.
        for level in logits:
            span = slice(start, start := start + level.shape[1])
            is_target = labels[:, span, None] == jnp.arange(self.num_classes)
            errors = focal_loss(level, is_target, self.focal_alpha, self.focal_gamma)
            total += jnp.where(counted[:, span, None], errors, 0).sum((1, 2))
        return total

    def box_errors(self, outputs: Array, anchors: Array, targets: Targets) -> Array:
        """[B, A] the `box_loss` of each positive anchor, times `box_weight`."""
        if self.box_loss in ("huber", "l1"):
            offsets = outputs[..., :4] - box_ops.encode(targets.boxes, anchors)
            is_huber = self.box_loss == "huber"
            errors = huber_loss(offsets, _HUBER_DELTA).mean(2) if is_huber else abs(offsets).sum(2)
        elif self.box_loss == "giou":
            errors = 1 - box_ops.generalized_iou(self.decode(outputs, anchors), targets.boxes)
        else:
            errors = -jnp.log(box_ops.iou(self.decode(outputs, anchors), targets.boxes, 1))
        return self.box_weight * jnp.where(targets.match.positive, errors, 0)

    def cut(self, scores: Array) -> Array:
        return jnp.where(scores > self.min_score, scores, 0)

    def detect(self, images: Array, sizes: Array) -> Detections:
        logits, outputs = self(self.normalized(images, sizes))
        anchors = self.pools([jnp.asarray(x) for x in self._anchors(images, logits).values()])
        count = max(self.candidates, _CANDIDATES_PER_DETECTION * self.max_detections)

        def candidates(logits: Array, outputs: Array, anchors: Array) -> tuple[Array, ...]:
            def score(logits: Array, rows: Any) -> Array:
                return self.scores(logits, outputs[rows])

            scores, chosen, labels = top_pairs(logits, count, score)
            return self.decode(outputs[chosen], anchors[chosen]), scores, labels

        def one_image(logits: list[Array], outputs: list[Array], size: Array) -> Detections:
            found = map(candidates, self.pools(logits), self.pools(outputs), anchors)
            boxes, scores, labels = map(jnp.concatenate, zip(*found, strict=True))
            boxes = box_ops.clip(boxes, size)
            # A box that lay wholly in the padding is empty by now.
            scores = jnp.where(box_ops.area(boxes) > 0, scores, 0)
            kept, scores = nms(boxes, scores, labels, self.max_detections, self.nms, self.nms_iou)
            floor = self.min_score if self.nms == "soft" else 0
            return Detections(boxes[kept], scores, labels[kept], scores > floor)

        return jax.vmap(one_image)(
            _flattened(logits, self.num_classes), _flattened(outputs, self.box_outputs), sizes
        )

    @nn.nowrap
    def _anchors(self, images: Array, outputs: Pyramid) -> Levels:
        grids = {level: x.shape[1:3] for level, x in outputs.items()}
        return self.anchors.by_level(images.shape[1:3], grids)


def _flattened(outputs: Pyramid, width: int) -> list[Array]:
    return [at_least_float32(x).reshape(len(x), -1, width) for x in outputs.values()]
