"""Every config key and its default. docs/configuration.md explains them."""

from ml_collections import ConfigDict, FieldReference
from ml_collections.config_dict import placeholder

# Backbone, image size, neck width, neck cells and head depth of D0 to D7.
_COMPOUND_SCALING = (
    (0, 512, 64, 3, 3),
    (1, 640, 88, 4, 3),
    (2, 768, 112, 5, 3),
    (3, 896, 160, 6, 4),
    (4, 1024, 224, 7, 4),
    (5, 1280, 288, 7, 4),
    (6, 1280, 384, 8, 5),
    (6, 1536, 384, 8, 5),
)


def _any_type(default: object) -> FieldReference:
    return FieldReference(default, field_type=object)


def efficientdet(size: int) -> ConfigDict:
    """EfficientDet-D`size` on COCO, on the MRFPN paper's schedule. Placeholders are derived."""
    backbone, image_size, width, cells, head_depth = _COMPOUND_SCALING[size]
    config = {
        "seed": 0,
        "data": {
            "source": _any_type("tfds:coco/2017"),
            "images": placeholder(object),
            "tfds_dir": placeholder(object),
            "train_split": placeholder(str),
            "eval_split": placeholder(str),
            "holdout": 0.2,
            "voc_recipe": "07+12",
            "image_size": _any_type(image_size),
            "flip": True,
            "scale_range": placeholder(tuple),
            "max_objects": placeholder(int),
            "threads": placeholder(int),
        },
        "model": {
            "backbone": f"efficientnet_b{backbone}",
            "pretrained": _any_type(True),
            "num_classes": placeholder(int),
            "padding": placeholder(str),
            "pixel_mean": placeholder(tuple),
            "pixel_std": placeholder(tuple),
            "bn_momentum": placeholder(float),
            "stochastic_depth": 0.2 if size else 0.0,
            "neck": {
                "width": width,
                "cells": cells,
                "skip": "same",
                "fusion": "sum" if size >= 6 else "weighted",
                "cam": False,
                "pooling": "avg+max",
                "residual_from": "backbone",
            },
            "head": {
                "depth": head_depth,
                "output_init": placeholder(str),
                "anchor_scale": 5.0 if size == 7 else 4.0,
                "anchor_octaves": 3,
                "anchor_shapes": ((1.0, 1.0), (2**0.5, 2**-0.5), (2**-0.5, 2**0.5)),
                "focal_alpha": 0.25,
                "focal_gamma": 1.5,
                "box_weight": 50.0,
            },
        },
        "train": {
            "batch_size": 16,
            "epochs": 100.0,
            "steps": placeholder(int),
            "optimizer": "sgd",
            "learning_rate": placeholder(float),
            "warmup_steps": placeholder(int),
            "momentum": 0.9,
            "weight_decay": 4e-5,
            "clip_norm": 10.0,
            "ema_decay": placeholder(float),
            "precision": "auto",
            "log_every": 20,
            "checkpoint_every": placeholder(int),
            "keep_checkpoints": 3,
        },
        "eval": {
            "every": placeholder(int),
            "batch_size": placeholder(int),
            "nms": "soft",
            "nms_iou": 0.5,
            "min_score": 0.001,
            "max_detections": placeholder(int),
            "scorer": "hotcoco",
            "voc_metric": placeholder(str),
        },
    }
    return ConfigDict(config).lock()


def mrfpn(size: int) -> ConfigDict:
    """MRFPN-D`size` on COCO: EfficientDet with the modified BiFPN and CAM."""
    config = efficientdet(size)
    config.model.neck.skip = "coarser"
    config.model.neck.cam = True
    return config


def on_voc(config: ConfigDict, recipe: str = "07++12") -> ConfigDict:
    """Moves a config to PASCAL VOC. The default recipe is the MRFPN paper's."""
    config.data.source = "tfds:voc/2007+tfds:voc/2012"
    config.data.voc_recipe = recipe
    return config
