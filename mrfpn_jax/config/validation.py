"""The checks that need neither data nor devices."""

import copy
import math
import os
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import efficientdet
from mrfpn_jax.config.keys import PATH_KEYS, as_tuples, assign, flatten
from mrfpn_jax.errors import UserError, some_of

SIDE_STEP, _TOP_STRIDE, MAX_SIDE = 32, 128, 8192
_CHOICES = {
    "data.voc_recipe": ("07+12", "07++12"),
    "model.backbone": tuple(f"efficientnet_b{size}" for size in range(7)),
    "model.padding": ("same", "symmetric"),
    "model.neck.skip": ("same", "coarser", "finer"),
    "model.neck.fusion": ("weighted", "sum"),
    "model.neck.pooling": ("none", "max", "avg", "avg+max"),
    "model.neck.residual_from": ("backbone", "neck"),
    "model.head.output_init": ("fan_in", "small"),
    "train.optimizer": ("sgd", "adamw"),
    "train.precision": ("auto", "float32", "bfloat16"),
    "eval.nms": ("hard", "soft"),
    "eval.scorer": ("hotcoco", "pycocotools"),
    "eval.voc_metric": ("11-point", "all-point"),
}


def _positive(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def _numbers(value: Any, count: int, test: Callable[[Any], bool] = _positive) -> bool:
    return isinstance(value, tuple) and len(value) == count and all(map(test, value))


def _fraction(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < 1


# What a value must be, the test of that, and the keys that it applies to.
_RULES: tuple[tuple[str, Callable[[Any], bool], str], ...] = (
    (
        "above 0",
        _positive,
        "data.max_objects data.threads model.num_classes model.neck.width model.head.anchor_scale "
        "model.head.anchor_octaves train.batch_size train.epochs train.steps train.learning_rate "
        "train.log_every train.checkpoint_every train.keep_checkpoints eval.batch_size "
        "eval.max_detections",
    ),
    (
        "0 or more",
        lambda value: 0 <= value < math.inf,
        "model.neck.cells model.head.depth model.head.focal_gamma model.head.box_weight "
        "train.warmup_steps train.weight_decay train.clip_norm eval.every",
    ),
    (
        "at least 0 and below 1",
        _fraction,
        "model.bn_momentum model.stochastic_depth model.head.focal_alpha train.momentum "
        "train.ema_decay eval.nms_iou eval.min_score",
    ),
    ("a share above 0 and below 1, like 0.2", lambda value: 0 < value < 1, "data.holdout"),
    ("a folder", lambda value: isinstance(value, str | tuple), "data.images"),
    ("from 0 to 2**32 - 1", lambda value: 0 <= value < 2**32, "seed"),
    (
        "a lower and a higher scale, like 0.8,1.3",
        lambda value: _numbers(value, 2) and value[0] <= value[1],
        "data.scale_range",
    ),
    ("three numbers from 0 to 1", lambda value: _numbers(value, 3, _fraction), "model.pixel_mean"),
    ("three numbers above 0", lambda value: _numbers(value, 3), "model.pixel_std"),
    (
        "(width, height) factors, like (1,1),(1.4,0.7)",
        lambda value: bool(value) and all(_numbers(shape, 2) for shape in value),
        "model.head.anchor_shapes",
    ),
    (
        "True, False, a Hugging Face id or a file",
        lambda value: isinstance(value, bool | str) and value != "",
        "model.pretrained",
    ),
    (
        "a folder, an annotation file, tfds:NAME or shapes",
        lambda value: bool(value) and isinstance(value, str | tuple),
        "data.source",
    ),
)


def validated(config: ConfigDict) -> ConfigDict:
    """A checked copy, with paths as text and `data.image_size` as (height, width)."""
    config = copy.deepcopy(config)
    defaults = flatten(efficientdet(0))
    if missing := sorted(defaults.keys() - flatten(config).keys()):
        raise UserError(
            f"The config lacks {some_of(missing)}. Start from a shipped one: "
            'config = mrfpn_jax.get_config("mrfpn_d1").'
        )
    for key in PATH_KEYS:
        assign(config, key, _paths_as_text(as_tuples(config[key])))
    values = flatten(config)
    for key, default in defaults.items():
        if values[key] is None and default is not None:
            raise UserError(f"{key} needs a value, such as {default}.")
        if isinstance(values[key], bool) and not isinstance(default, bool):
            raise UserError(f"{key} cannot be {values[key]}: it is not a switch.")
    for key, choices in _CHOICES.items():
        if values[key] not in (None, *choices):
            raise UserError(f"{key} cannot be {values[key]!r}. Choose from: {', '.join(choices)}.")
    for expected, test, keys in _RULES:
        for key in keys.split():
            if values[key] is not None and not test(values[key]):
                raise UserError(f"{key} must be {expected}, not {values[key]!r}.")
    config.data.image_size = _image_size(values["data.image_size"])
    return config


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_paths_as_text, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _image_size(given: Any) -> tuple[int, int]:
    size = given if isinstance(given, tuple) else (given, given)
    if not _numbers(size, 2, lambda side: isinstance(side, int)):
        raise UserError(
            f"data.image_size must be like 256, or 256,384 (height, width), not {given!r}."
        )
    for side in size:
        if side % SIDE_STEP or not _TOP_STRIDE <= side <= MAX_SIDE:
            neighbours = (side // SIDE_STEP, -(-side // SIDE_STEP))
            fits = {min(max(n * SIDE_STEP, _TOP_STRIDE), MAX_SIDE) for n in neighbours}
            raise UserError(
                f"The pyramid cannot take data.image_size={given}: each side must be a multiple of "
                f"{SIDE_STEP}, from {_TOP_STRIDE} to {MAX_SIDE}. "
                f"Use {' or '.join(map(str, sorted(fits)))} in place of {side}."
            )
    return size
