"""Whole detectors from torchvision: FCOS and RetinaNet, on a ResNet or a ResNeXt."""

import os
import re
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import one_stage
from mrfpn_jax.config.derived import LONG_RUN_MODEL
from mrfpn_jax.config.keys import fill_unset
from mrfpn_jax.errors import UserError
from mrfpn_jax.models.backbones.resnet import LAYOUTS
from mrfpn_jax.models.build import build_detector
from mrfpn_jax.models.variables import variable_shapes
from mrfpn_jax.structures import Tree
from mrfpn_jax.weights.state_dicts import (
    LEAF_NAMES,
    Rules,
    StateDict,
    convert,
    read_state_dict,
    renamed,
)
from mrfpn_jax.weights.timm import default_conventions, resnet_name

_BODY, _FPN = "backbone.body.", "backbone.fpn."
_CLASSES, _BOXES = "head.classification_head.", "head.regression_head."
_CENTERNESS = _BOXES + "bbox_ctrness."
_LOWEST_LEVEL = 3
# (width, height) factors, in torchvision's order.
_ANCHOR_SHAPES = ((2**0.5, 2**-0.5), (1.0, 1.0), (2**-0.5, 2**0.5))
# torchvision loads this one file with an epsilon of 0.
_WITHOUT_EPSILON = "retinanet_resnet50_fpn_coco-eeacb38b"
_TOWERS = {"class": _CLASSES, "box": _BOXES}
_RULES: Rules = (
    (r"neck/lateral(\d)", lambda m: f"{_FPN}inner_blocks.{int(m[1]) - _LOWEST_LEVEL}.0"),
    (r"neck/output([67])", _FPN + r"extra_blocks.p\1"),
    (r"neck/output(\d)", lambda m: f"{_FPN}layer_blocks.{int(m[1]) - _LOWEST_LEVEL}.0"),
    (r"(\w+)_head/conv(\d+)", lambda m: f"{_TOWERS[m[1]]}conv.{m[2]}.0"),
    (r"(\w+)_head/norm(\d+)", lambda m: f"{_TOWERS[m[1]]}conv.{m[2]}.1"),
    ("class_head/output", _CLASSES + "cls_logits"),
    ("box_head/output", _BOXES + "bbox_reg"),
)


def import_torchvision(checkpoint: str | os.PathLike[str]) -> tuple[ConfigDict, Tree]:
    """The config and variables for a checkpoint. Its tensors tell which model it is.

    In torchvision's COCO checkpoints, label n is COCO's category n.
    """
    state = read_state_dict(Path(checkpoint))
    for needed in (_BODY + "layer4.0.conv1.weight", _CLASSES + "cls_logits.bias"):
        if needed not in state:
            raise UserError(
                f"{checkpoint} is not torchvision's FCOS or RetinaNet on a ResNet: "
                f"it lacks {needed}."
            )
    config = _config_for(_in_todays_names(state))
    if Path(checkpoint).stem == _WITHOUT_EPSILON:
        config.model.bn_epsilon = 0.0
    return config, convert_torchvision(state, variable_shapes(build_detector(config)))


def convert_torchvision(state: StateDict, like: Tree) -> Tree:
    """torchvision's tensors, in the collections and shapes of `like`."""
    tensors = _in_todays_names(state)
    for leaf in ("weight", "bias"):
        boxes, classes = f"{_BOXES}bbox_reg.{leaf}", f"{_CLASSES}cls_logits.{leaf}"
        if _CENTERNESS + leaf in tensors:
            tensors[boxes] = np.concatenate([tensors[boxes], tensors.pop(_CENTERNESS + leaf)])
            continue
        # Its anchors are ordered by shape, then size.
        for name in (boxes, classes):
            by_anchor = tensors[name].reshape(len(_ANCHOR_SHAPES), 3, -1)
            tensors[name] = by_anchor.swapaxes(0, 1).reshape(tensors[name].shape)
    for name in [name for name in tensors if re.fullmatch(r"head\..*\.0\.weight", name)]:
        # RetinaNet's second version leaves out the biases that a norm follows.
        tensors.setdefault(name.removesuffix("weight") + "bias", np.zeros(len(tensors[name])))
    return convert(tensors, like, _torchvision_name, complete=r".*")


def _torchvision_name(path: tuple[str, ...]) -> str:
    if path[0] == "backbone":
        return _BODY + resnet_name(path[1:])
    return f"{renamed('/'.join(path[:-1]), _RULES)}.{LEAF_NAMES[path[-1]]}"


def _in_todays_names(state: StateDict) -> dict[str, np.ndarray]:
    """Older files, and FCOS's towers, number their layers in one flat list."""
    period = 3 if _CENTERNESS + "bias" in state else 2

    def nested(name: str) -> str:
        name = re.sub(r"(_blocks\.\d)\.(weight|bias)$", r"\1.0.\2", name)
        return re.sub(
            r"(?<=_head\.conv\.)(\d+)(?=\.(weight|bias)$)",
            lambda m: "{}.{}".format(*divmod(int(m[1]), period)),
            name,
        )

    return {nested(name): tensor for name, tensor in state.items()}


def _config_for(state: StateDict) -> ConfigDict:
    is_fcos, has_norms = _CENTERNESS + "bias" in state, _CLASSES + "conv.0.1.weight" in state
    anchors = len(state[_BOXES + "bbox_reg.bias"]) // 4
    if anchors != (1 if is_fcos else 9) or _FPN + "extra_blocks.p6.weight" not in state:
        raise UserError("Only torchvision's usual anchors and levels, 3 to 7, can be imported.")
    config = one_stage("fcos_improved" if is_fcos else "retinanet", _backbone_of(state), "fpn")
    model, head = config.model, config.model.head
    model.pretrained, model.freeze_bn, model.frozen_stages = False, True, 2
    model.num_classes = len(state[_CLASSES + "cls_logits.bias"]) // anchors
    model.neck.width, p6_inputs = state[_FPN + "extra_blocks.p6.weight"].shape[:2]
    model.neck.extra_from = "neck" if p6_inputs == model.neck.width else "backbone"
    head.like_torchvision, head.group_norm = True, has_norms
    head.depth = sum(bool(re.fullmatch(_CLASSES + r"conv\.\d+\.0\.weight", key)) for key in state)
    if is_fcos:
        config.eval.min_score = 0.2
    else:
        head.anchor_shapes, head.box_loss = _ANCHOR_SHAPES, "giou" if has_norms else "l1"
        config.eval.max_detections = 300
    fill_unset(config, default_conventions(model.backbone) | LONG_RUN_MODEL)
    return config


def _backbone_of(state: StateDict) -> str:
    blocks = tuple(
        sum(bool(re.fullmatch(rf"{_BODY}layer{n}\.\d+\.conv1\.weight", key)) for key in state)
        for n in (1, 2, 3, 4)
    )
    outputs, depth = state[_BODY + "layer1.0.conv2.weight"].shape[:2]
    layout = (blocks, outputs // depth, depth if _BODY + "layer1.0.conv3.weight" in state else 0)
    for name, known in LAYOUTS.items():
        if known == layout:
            return name
    raise UserError(f"The checkpoint's backbone is none of {', '.join(LAYOUTS)}.")
