"""Mask R-CNN with FPN on ResNet-50, on COCO 2017. The MGFPN paper reports 34.4 AP."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import two_stage


def get_config() -> ConfigDict:
    return two_stage("mask_rcnn", "resnet50", "fpn")
