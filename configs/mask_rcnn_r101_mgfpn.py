"""Mask R-CNN with MGFPN on ResNet-101, on COCO 2017. The MGFPN paper reports 37.1 AP."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import two_stage


def get_config() -> ConfigDict:
    return two_stage("mask_rcnn", "resnet101", "mgfpn")
