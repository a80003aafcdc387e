"""Whole detectors from the `effdet` package (rwightman/efficientdet-pytorch)."""

import os
import re
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import efficientdet
from mrfpn_jax.config.derived import LONG_RUN_MODEL
from mrfpn_jax.config.keys import fill_unset
from mrfpn_jax.errors import UserError
from mrfpn_jax.models.build import build_detector
from mrfpn_jax.models.necks.bifpn import WIRINGS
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
from mrfpn_jax.weights.timm import default_conventions, efficientnet_name

_NODES = list(WIRINGS["same"])
_ANCHOR_SHAPES = ((1.0, 1.0), (1.4, 0.7), (0.7, 1.4))
_ANCHORS_PER_CELL = 9
_CLASS_BIAS = "class_net.predict.conv_pw.bias"
_LOWEST_LEVEL = 3


def _node(match: re.Match[str]) -> str:
    return f"fpn.cell.{match[1]}.fnode.{_NODES.index(match[2])}"


_NODE, _HEAD = r"neck/bifpn/cell(\d+)_(\w+)/", r"(class|box)_head/"
_NORM = r"norm/(\w+)"
_EDGE = _NODE + r"from_in(\d)/"


def _edge(match: re.Match[str]) -> str:
    return f"{_node(match)}.combine.resample.{int(match[3]) - _LOWEST_LEVEL}.conv"


_RULES: Rules = (
    ("neck/lateral6/(?:conv/)?(weight|bias)", r"fpn.resample.3.conv.conv.\1"),
    ("neck/lateral6/" + _NORM, r"fpn.resample.3.conv.bn.\1"),
    (_EDGE + "(?:conv/)?(weight|bias)", lambda m: f"{_edge(m)}.conv.{m[4]}"),
    (_EDGE + _NORM, lambda m: f"{_edge(m)}.bn.{m[4]}"),
    (_NODE + "fusion", lambda m: f"{_node(m)}.combine.edge_weights"),
    (_NODE + "depthwise/weight", lambda m: f"{_node(m)}.after_combine.conv.conv_dw.weight"),
    (
        _NODE + "pointwise/(?:conv/)?(weight|bias)",
        lambda m: f"{_node(m)}.after_combine.conv.conv_pw.{m[3]}",
    ),
    (_NODE + "pointwise/" + _NORM, lambda m: f"{_node(m)}.after_combine.conv.bn.{m[3]}"),
    (_HEAD + r"depthwise(\d+)/weight", r"\1_net.conv_rep.\2.conv_dw.weight"),
    (_HEAD + r"pointwise(\d+)/weight", r"\1_net.conv_rep.\2.conv_pw.weight"),
    (_HEAD + r"bias(\d+)", r"\1_net.conv_rep.\2.conv_pw.bias"),
    (
        _HEAD + r"norm(\d+)_level(\d)/(\w+)",
        lambda m: f"{m[1]}_net.bn_rep.{m[2]}.{int(m[3]) - _LOWEST_LEVEL}.bn.{m[4]}",
    ),
    (_HEAD + "output_depthwise/weight", r"\1_net.predict.conv_dw.weight"),
    (_HEAD + r"output/(\w+)", r"\1_net.predict.conv_pw.\2"),
)


def _effdet_name(path: tuple[str, ...]) -> str:
    if path[0] == "backbone":
        return f"backbone.{efficientnet_name(path[1:])}"
    return renamed("/".join((*path[:-1], LEAF_NAMES.get(path[-1], path[-1]))), _RULES)


def effdet_config(name: str, num_classes: int) -> ConfigDict:
    """Our config for one of effdet's models, with its padding, anchors and NMS."""
    match = re.fullmatch(r"tf_efficientdet_d([0-7])|efficientdet_d([0-3])", name)
    if not match:
        raise UserError(
            f"Cannot import {name}: only tf_efficientdet_d0 to d7 and efficientdet_d0 to d3."
        )
    config = efficientdet(int(match[1] or match[2]))
    config.model.pretrained = False
    config.model.num_classes = num_classes
    config.model.padding = "same" if match[1] else "symmetric"
    config.model.head.anchor_shapes = _ANCHOR_SHAPES
    config.eval.nms = "hard"
    fill_unset(config, default_conventions(config.model.backbone) | LONG_RUN_MODEL)
    return config


def convert_effdet(state: StateDict, like: Tree) -> Tree:
    """effdet's tensors, in the collections and shapes of `like`."""
    state = dict(state)
    for name, tensor in list(state.items()):
        if name.startswith("box_net.predict.conv_pw."):
            # effdet's offsets are (ty, tx, th, tw).
            state[name] = tensor[np.arange(len(tensor)) ^ 1]
        if re.fullmatch(r"(fpn|\w+_net)\..*\.conv(_pw)?\.weight", name):
            # Its own models leave out the biases that a norm follows.
            state.setdefault(name.removesuffix("weight") + "bias", np.zeros(len(tensor)))
    return convert(state, like, _effdet_name, complete=r"backbone\.blocks|fpn")


def import_effdet(checkpoint: str | os.PathLike[str], name: str) -> tuple[ConfigDict, Tree]:
    """The config and variables for a checkpoint of effdet's model `name`.

    In its COCO checkpoints, label n is COCO's category n + 1.
    """
    state = read_state_dict(Path(checkpoint))
    if _CLASS_BIAS not in state:
        raise UserError(f"{checkpoint} is not an effdet checkpoint: it lacks {_CLASS_BIAS}.")
    return from_effdet(state, name)


def effdet_name(state: StateDict, file: Path) -> str | None:
    """Which of its models the tensors are of. D6 and D7 differ only in their files' names."""
    if (kernel := state.get("class_net.predict.conv_pw.weight")) is None:
        return None
    sizes = [n for n in range(8) if efficientdet(n).model.neck.width == kernel.shape[1]]
    if not sizes or "backbone.conv_stem.weight" not in state or "_ap" in file.stem:
        raise UserError(f"Cannot import {file}: only the plain EfficientDets, D0 to D7.")
    # Only the models from TensorFlow have biases that a norm follows.
    prefix = "tf_" * ("fpn.resample.3.conv.conv.bias" in state)
    return f"{prefix}efficientdet_d{sizes[-1] if 'd7' in file.stem else sizes[0]}"


def from_effdet(state: StateDict, name: str) -> tuple[ConfigDict, Tree]:
    config = effdet_config(name, len(state[_CLASS_BIAS]) // _ANCHORS_PER_CELL)
    return config, convert_effdet(state, variable_shapes(build_detector(config)))
