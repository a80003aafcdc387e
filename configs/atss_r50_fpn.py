"""ATSS with FPN on ResNet-50, on COCO 2017. Its authors report 39.3 AP."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import mgfpn_paper


def get_config() -> ConfigDict:
    return mgfpn_paper("atss", "resnet50", "fpn")
