"""Faster R-CNN with FPN on ResNet-50, on COCO 2017."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import two_stage


def get_config() -> ConfigDict:
    return two_stage("faster_rcnn", "resnet50", "fpn")
