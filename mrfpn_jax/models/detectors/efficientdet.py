"""EfficientDet's heads, loss and decoding, over any backbone and neck. MRFPN shares them."""

import math
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from mrfpn_jax.models.detectors.base import Detector
from mrfpn_jax.models.heads.separable import SeparableHead
from mrfpn_jax.models.layers import BatchNorm, Norm, Pyramid
from mrfpn_jax.ops import boxes as box_ops
from mrfpn_jax.ops.anchors import Anchors
from mrfpn_jax.ops.losses import focal_loss, huber_loss
from mrfpn_jax.ops.matching import match
from mrfpn_jax.ops.nms import Suppression, nms, top_pairs
from mrfpn_jax.ops.normalization import at_least_float32
from mrfpn_jax.structures import Batch, Detections

_CLASS_PRIOR = 0.01
_MATCH_IOU = 0.5
_HUBER_DELTA = 0.1
_CANDIDATES, _CANDIDATES_PER_DETECTION = 5000, 10


def _per_anchor(outputs: Pyramid, width: int) -> Array:
    """[B, A, width], in the order of `Anchors.boxes`."""
    levels = [x.reshape(len(x), -1, width) for x in outputs.values()]
    return at_least_float32(jnp.concatenate(levels, 1))


class EfficientDet(Detector):
    backbone: nn.Module
    neck: nn.Module
    num_classes: int
    head_depth: int = 3
    output_init: str = "fan_in"
    anchors: Anchors = Anchors()
    norm: Norm = BatchNorm
    focal_alpha: float = 0.25
    focal_gamma: float = 1.5
    box_weight: float = 50.0
    nms: Suppression = "soft"
    nms_iou: float = 0.5
    min_score: float = 0.001
    max_detections: int = 100

    def setup(self) -> None:
        count, prior = self.anchors.per_cell, -math.log(1 / _CLASS_PRIOR - 1)
        head = partial(
            SeparableHead, depth=self.head_depth, norm=self.norm, output_init=self.output_init
        )
        self.class_head = head(count * self.num_classes, initial_output=prior)
        self.box_head = head(count * 4)

    def __call__(self, images: Array, train: bool = False) -> tuple[Pyramid, Pyramid]:
        """Class logits and box offsets at every level, for normalised images."""
        pyramid = self.neck(self.backbone(images, train), train)
        return self.class_head(pyramid, train), self.box_head(pyramid, train)

    def loss(self, batch: Batch) -> dict[str, Array]:
        logits, offsets = self(self.normalized(batch.images, batch.sizes), train=True)
        anchors = self._anchor_boxes(batch.images, logits)
        matched, positive = match(anchors, batch.boxes, batch.valid, _MATCH_IOU)
        normaliser = positive.sum() + 1

        labels = jnp.where(positive, jnp.take_along_axis(batch.labels, matched, 1), -1)
        class_loss, start = jnp.zeros(()), 0
        # Level by level: joining the logits would copy the largest array of the step.
        for level in logits.values():
            level = at_least_float32(level).reshape(len(level), -1, self.num_classes)
            is_target = labels[:, start : start + level.shape[1], None] == jnp.arange(
                self.num_classes
            )
            losses = focal_loss(level, is_target, self.focal_alpha, self.focal_gamma)
            class_loss += (losses.sum((1, 2)) * batch.present).sum()
            start += level.shape[1]

        boxes = jnp.take_along_axis(batch.boxes, matched[..., None], 1)
        targets = box_ops.encode(jnp.where(positive[..., None], boxes, anchors), anchors)
        errors = huber_loss(_per_anchor(offsets, 4) - targets, _HUBER_DELTA)
        box_loss = self.box_weight * jnp.where(positive[..., None], errors, 0).sum() / 4
        return {"class_loss": class_loss / normaliser, "box_loss": box_loss / normaliser}

    def detect(self, images: Array, sizes: Array) -> Detections:
        logits, offsets = self(self.normalized(images, sizes))
        anchors = self._anchor_boxes(images, logits)
        candidates = max(_CANDIDATES, _CANDIDATES_PER_DETECTION * self.max_detections)

        def one_image(logits: Array, offsets: Array, size: Array) -> Detections:
            values, chosen, labels = top_pairs(logits, candidates)
            boxes = box_ops.clip(box_ops.decode(offsets[chosen], anchors[chosen]), size)
            # A box that lay wholly in the padding is empty by now.
            scores = jnp.where(box_ops.area(boxes) > 0, nn.sigmoid(values), 0)
            kept, scores = nms(boxes, scores, labels, self.max_detections, self.nms, self.nms_iou)
            return Detections(boxes[kept], scores, labels[kept], scores > self.min_score)

        return jax.vmap(one_image)(
            _per_anchor(logits, self.num_classes), _per_anchor(offsets, 4), sizes
        )

    @nn.nowrap
    def _anchor_boxes(self, images: Array, outputs: Pyramid) -> Array:
        grids = [x.shape[1:3] for x in outputs.values()]
        return jnp.asarray(self.anchors.boxes(images.shape[1:3], grids))
