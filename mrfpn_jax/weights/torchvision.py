"""Whole detectors from torchvision: FCOS, RetinaNet, Faster and Mask R-CNN, on any ResNet."""

import os
import re
from functools import partial
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import one_x, two_stage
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
_RPN, _PREDICTOR = "rpn.head.", "roi_heads.box_predictor."
_MASK_HEAD, _MASK_PREDICTOR = "roi_heads.mask_head.", "roi_heads.mask_predictor."
# (width, height) factors, in torchvision's order.
_ANCHOR_SHAPES = ((2**0.5, 2**-0.5), (1.0, 1.0), (2**-0.5, 2**0.5))
# torchvision loads these files with an epsilon of 0.
_WITHOUT_EPSILON = (
    "retinanet_resnet50_fpn_coco-eeacb38b",
    "fasterrcnn_resnet50_fpn_coco-258fb6c6",
    "maskrcnn_resnet50_fpn_coco-bf2d0c1e",
)
_TOWERS = {"class": _CLASSES, "box": _BOXES}


def _rules(lowest_level: int) -> Rules:
    return (
        (r"neck/lateral(\d)", lambda m: f"{_FPN}inner_blocks.{int(m[1]) - lowest_level}.0"),
        (r"neck/output([67])", _FPN + r"extra_blocks.p\1"),
        (r"neck/output(\d)", lambda m: f"{_FPN}layer_blocks.{int(m[1]) - lowest_level}.0"),
        (r"(class|box)_head/conv(\d+)", lambda m: f"{_TOWERS[m[1]]}conv.{m[2]}.0"),
        (r"(class|box)_head/norm(\d+)", lambda m: f"{_TOWERS[m[1]]}conv.{m[2]}.1"),
        ("class_head/output", _CLASSES + "cls_logits"),
        ("box_head/output", _BOXES + "bbox_reg"),
        ("proposal_head", _RPN + "conv.0.0"),
        ("proposal_head/output", _RPN + "bbox_pred"),
        (r"box_head/dense(\d)", lambda m: f"roi_heads.box_head.fc{6 + int(m[1])}"),
        ("box_head/classes", _PREDICTOR + "cls_score"),
        ("box_head/offsets", _PREDICTOR + "bbox_pred"),
        (r"mask_head/conv(\d+)", _MASK_HEAD + r"\1.0"),
        ("mask_head/upsample", _MASK_PREDICTOR + "conv5_mask"),
        ("mask_head", _MASK_PREDICTOR + "mask_fcn_logits"),
    )


def import_torchvision(checkpoint: str | os.PathLike[str]) -> tuple[ConfigDict, Tree]:
    """The config and variables for a checkpoint. Its tensors tell which model it is.

    The R-CNNs lose the background's slot, so their label n is torchvision's n + 1.
    """
    return from_torchvision(read_state_dict(Path(checkpoint)), Path(checkpoint))


def from_torchvision(state: StateDict, checkpoint: Path) -> tuple[ConfigDict, Tree]:
    state = _in_todays_names(state)
    has_head = _CLASSES + "cls_logits.bias" in state or _PREDICTOR + "cls_score.bias" in state
    if not (has_head and _BODY + "layer4.0.conv1.weight" in state):
        raise UserError(
            f"{checkpoint} is not torchvision's FCOS, RetinaNet, Faster or Mask R-CNN on a ResNet."
        )
    config = _two_stage_config(state) if _has_two_stages(state) else _one_stage_config(state)
    model = config.model
    model.pretrained, model.freeze_bn, model.frozen_stages = False, True, 2
    model.neck.width, model.head.like_torchvision = len(state[_FPN + "layer_blocks.0.0.bias"]), True
    if checkpoint.stem in _WITHOUT_EPSILON:
        model.bn_epsilon = 0.0
    fill_unset(config, default_conventions(model.backbone) | LONG_RUN_MODEL)
    return config, convert_torchvision(state, variable_shapes(build_detector(config)))


def convert_torchvision(state: StateDict, like: Tree) -> Tree:
    """torchvision's tensors, in the collections and shapes of `like`."""
    tensors, has_two_stages = _in_todays_names(state), _has_two_stages(state)
    (_arrange_two_stage if has_two_stages else _arrange_one_stage)(tensors)
    name_of = partial(_torchvision_name, _rules(2 if has_two_stages else 3))
    return convert(tensors, like, name_of, complete=r".*")


def _has_two_stages(state: StateDict) -> bool:
    return _RPN + "cls_logits.bias" in state


def _arrange_one_stage(tensors: dict[str, np.ndarray]) -> None:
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


def _arrange_two_stage(tensors: dict[str, np.ndarray]) -> None:
    for leaf in ("weight", "bias"):
        logits, name = tensors.pop(f"{_RPN}cls_logits.{leaf}"), f"{_RPN}bbox_pred.{leaf}"
        by_anchor = [x.reshape(len(logits), -1, *x.shape[1:]) for x in (tensors[name], logits)]
        tensors[name] = np.concatenate(by_anchor, 1).reshape(-1, *logits.shape[1:])
        # The background has neither a box nor a mask.
        tensors[f"{_PREDICTOR}bbox_pred.{leaf}"] = tensors[f"{_PREDICTOR}bbox_pred.{leaf}"][4:]
        if (name := f"{_MASK_PREDICTOR}mask_fcn_logits.{leaf}") in tensors:
            tensors[name] = tensors[name].reshape(tensors[name].shape[:2])[1:]
    # It flattens a region by channel, and we by cell.
    first, width = (
        tensors[name := "roi_heads.box_head.fc6.weight"],
        len(tensors[_RPN + "conv.0.0.bias"]),
    )
    tensors[name] = first.reshape(len(first), width, -1).swapaxes(1, 2).reshape(first.shape)
    for name in [name for name in tensors if name.startswith("roi_heads.box_")]:
        tensors[name] = tensors[name].T
    if (name := _MASK_PREDICTOR + "conv5_mask.weight") in tensors:
        tensors[name] = tensors[name].transpose(0, 2, 3, 1).reshape(width, -1)


def _torchvision_name(rules: Rules, path: tuple[str, ...]) -> str:
    if path[0] == "backbone":
        return _BODY + resnet_name(path[1:])
    layer, _, leaf = "/".join(path).replace("_bias", "/bias").rpartition("/")
    return f"{renamed(layer, rules)}.{LEAF_NAMES[leaf]}"


def _in_todays_names(state: StateDict) -> dict[str, np.ndarray]:
    """Older files, and FCOS's towers, number their layers in one flat list."""
    period = 3 if _CENTERNESS + "bias" in state else 2

    def nested(name: str) -> str:
        name = re.sub(r"(_blocks\.\d)\.(weight|bias)$", r"\1.0.\2", name)
        name = re.sub(r"(rpn\.head\.conv)\.(weight|bias)$", r"\1.0.0.\2", name)
        name = re.sub(r"mask_fcn(\d+)", lambda m: f"{int(m[1]) - 1}.0", name)
        return re.sub(
            r"(?<=_head\.conv\.)(\d+)(?=\.(weight|bias)$)",
            lambda m: "{}.{}".format(*divmod(int(m[1]), period)),
            name,
        )

    return {nested(name): tensor for name, tensor in state.items()}


def _count(state: StateDict, pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, name)) for name in state)


def _one_stage_config(state: StateDict) -> ConfigDict:
    is_fcos, has_norms = _CENTERNESS + "bias" in state, _CLASSES + "conv.0.1.weight" in state
    anchors = len(state[_BOXES + "bbox_reg.bias"]) // 4
    if anchors != (1 if is_fcos else 9) or _FPN + "extra_blocks.p6.weight" not in state:
        raise UserError("Only torchvision's usual anchors and levels, 3 to 7, can be imported.")
    config = one_x("fcos_improved" if is_fcos else "retinanet", _backbone_of(state), "fpn")
    model, head = config.model, config.model.head
    model.num_classes = len(state[_CLASSES + "cls_logits.bias"]) // anchors
    width, p6_inputs = state[_FPN + "extra_blocks.p6.weight"].shape[:2]
    model.neck.extra_from = "neck" if p6_inputs == width else "backbone"
    head.group_norm, head.depth = has_norms, _count(state, _CLASSES + r"conv\.\d+\.0\.weight")
    if is_fcos:
        config.eval.min_score = 0.2
    else:
        head.anchor_shapes, head.box_loss = _ANCHOR_SHAPES, "giou" if has_norms else "l1"
        config.eval.max_detections = 300
    return config


def _two_stage_config(state: StateDict) -> ConfigDict:
    has_usual_anchors = len(state[_RPN + "cls_logits.bias"]) == len(_ANCHOR_SHAPES)
    usual = {_FPN + "layer_blocks.3.0.bias", "roi_heads.box_head.fc6.weight"}
    if not (has_usual_anchors and usual <= state.keys()):
        raise UserError(
            "Of torchvision's R-CNNs, only the first versions (not _v2) can be imported, "
            "with their usual anchors and levels."
        )
    depth = _count(state, _MASK_HEAD + r"\d+\.0\.weight")
    config = two_stage("mask_rcnn" if depth else "faster_rcnn", _backbone_of(state), "fpn")
    config.model.num_classes = len(state[_PREDICTOR + "cls_score.bias"]) - 1
    config.model.head.update(
        depth=depth, anchor_shapes=_ANCHOR_SHAPES, box_loss="smooth_l1", train_proposals=2000
    )
    return config


def _backbone_of(state: StateDict) -> str:
    blocks = tuple(_count(state, rf"{_BODY}layer{n}\.\d+\.conv1\.weight") for n in (1, 2, 3, 4))
    outputs, depth = state[_BODY + "layer1.0.conv2.weight"].shape[:2]
    layout = (blocks, outputs // depth, depth if _BODY + "layer1.0.conv3.weight" in state else 0)
    for name, known in LAYOUTS.items():
        if known == layout:
            return name
    raise UserError(f"The checkpoint's backbone is none of {', '.join(LAYOUTS)}.")
