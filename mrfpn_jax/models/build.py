"""From a resolved config to a detector."""

from functools import partial

import jax.numpy as jnp
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from mrfpn_jax.models.backbones.efficientnet import SCALING, EfficientNet
from mrfpn_jax.models.detectors.efficientdet import EfficientDet
from mrfpn_jax.models.layers import BatchNorm
from mrfpn_jax.models.necks.mrfpn import MRFPN
from mrfpn_jax.ops.anchors import Anchors

# Backbones trained in TensorFlow pad "same" and those trained in PyTorch do not;
# each has its framework's epsilon.
_BACKBONE_EPSILON = {"same": 1e-3, "symmetric": 1e-5}


def build_detector(config: ConfigDict, dtype: DTypeLike = jnp.float32) -> EfficientDet:
    model, neck, head = config.model, config.model.neck, config.model.head
    norm = partial(BatchNorm, momentum=model.bn_momentum)
    return EfficientDet(
        backbone=EfficientNet(
            *SCALING[model.backbone],
            padding=model.padding,
            stochastic_depth=model.stochastic_depth,
            norm=partial(norm, epsilon=_BACKBONE_EPSILON[model.padding]),
        ),
        neck=MRFPN(
            width=neck.width,
            cells=neck.cells,
            skip=neck.skip,
            fusion=neck.fusion,
            cam=neck.cam,
            pooling=neck.pooling,
            residual_from=neck.residual_from,
            padding=model.padding,
            norm=norm,
        ),
        num_classes=model.num_classes,
        head_depth=head.depth,
        output_init=head.output_init,
        anchors=Anchors(head.anchor_scale, head.anchor_octaves, head.anchor_shapes),
        norm=norm,
        focal_alpha=head.focal_alpha,
        focal_gamma=head.focal_gamma,
        box_weight=head.box_weight,
        nms=config.eval.nms,
        nms_iou=config.eval.nms_iou,
        min_score=config.eval.min_score,
        max_detections=config.eval.max_detections,
        pixel_mean=model.pixel_mean,
        pixel_std=model.pixel_std,
        dtype=dtype,
    )
