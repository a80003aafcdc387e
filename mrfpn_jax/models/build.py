"""From a resolved config to a detector."""

import dataclasses
from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from mrfpn_jax.config.parts import FCOS_HEADS, NECKS
from mrfpn_jax.models.backbones.base import Backbone
from mrfpn_jax.models.backbones.efficientnet import SCALING, EfficientNet, MobileNetV2
from mrfpn_jax.models.backbones.resnet import LAYOUTS, ResNet
from mrfpn_jax.models.detectors.anchored import EfficientDet, RetinaNet
from mrfpn_jax.models.detectors.centred import ATSS, FCOS
from mrfpn_jax.models.detectors.one_stage import OneStage
from mrfpn_jax.models.heads.dense import DenseHead
from mrfpn_jax.models.heads.separable import SeparableHead
from mrfpn_jax.models.layers import BatchNorm, Norm
from mrfpn_jax.models.necks.fpn import FPN
from mrfpn_jax.models.necks.mrfpn import MRFPN
from mrfpn_jax.ops.anchors import Anchors, Layout

# Backbones trained in TensorFlow pad "same" and those trained in PyTorch do not;
# each has its framework's epsilon.
_BACKBONE_EPSILON = {"same": 1e-3, "symmetric": 1e-5}
_DETECTORS: dict[str, tuple[type[OneStage], Layout]] = {
    "efficientdet": (EfficientDet, "stretched"),
    "retinanet": (RetinaNet, "corner"),
    "atss": (ATSS, "centred"),
    **dict.fromkeys(FCOS_HEADS, (FCOS, "centred")),
}


def build_detector(config: ConfigDict, dtype: DTypeLike = jnp.float32) -> OneStage:
    model, head = config.model, config.model.head
    norm = partial(BatchNorm, momentum=model.bn_momentum)
    kind, layout = _DETECTORS[head.name]
    layout = "torchvision" if head.like_torchvision else layout
    own: dict[str, Any] = {}
    if kind is FCOS:
        own = {"centre_radius": head.centre_radius, "distances": head.distances}
    if kind is EfficientDet:
        tower: Any = partial(SeparableHead, norm=norm)
    else:
        tower = partial(DenseHead, group_norm=head.group_norm)
    return kind(
        backbone=_backbone(model, norm),
        neck=_neck(model, norm),
        num_classes=model.num_classes,
        tower=partial(tower, depth=head.depth, output_init=head.output_init),
        anchors=Anchors(head.anchor_scale, head.anchor_octaves, head.anchor_shapes, layout),
        focal_alpha=head.focal_alpha,
        focal_gamma=head.focal_gamma,
        box_loss=head.box_loss,
        box_weight=head.box_weight,
        like_torchvision=head.like_torchvision,
        nms=config.eval.nms,
        nms_iou=config.eval.nms_iou,
        min_score=config.eval.min_score,
        max_detections=config.eval.max_detections,
        pixel_mean=model.pixel_mean,
        pixel_std=model.pixel_std,
        dtype=dtype,
        **own,
    )


def _backbone(model: ConfigDict, norm: Norm) -> Backbone:
    epsilon = _BACKBONE_EPSILON[model.padding] if model.bn_epsilon is None else model.bn_epsilon
    shared: dict[str, Any] = {
        "norm": partial(norm, epsilon=epsilon),
        "freeze_bn": model.freeze_bn,
        "frozen_stages": model.frozen_stages,
    }
    if model.backbone in LAYOUTS:
        blocks, groups, group_width = LAYOUTS[model.backbone]
        return ResNet(blocks=blocks, groups=groups, group_width=group_width, **shared)
    shared |= {"padding": model.padding, "stochastic_depth": model.stochastic_depth}
    if model.backbone in SCALING:
        return EfficientNet(*SCALING[model.backbone], **shared)
    return MobileNetV2(**shared)


def _neck(model: ConfigDict, norm: Norm) -> nn.Module:
    """Each of the module's fields takes the config key of its name."""
    neck = model.neck
    if neck.name in NECKS:
        module = FPN if neck.name in ("fpn", "mgfpn") else MRFPN
        values = {**neck, "padding": model.padding, "norm": norm}
    else:
        module, values = neck.module, {**neck.options, "width": neck.width}
    names = {field.name for field in dataclasses.fields(module)} - {"name"}
    return module(**{name: value for name, value in values.items() if name in names})
