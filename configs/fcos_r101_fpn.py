"""FCOS with FPN on ResNet-101, on COCO 2017. The MGFPN paper reports 41.5 AP."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import mgfpn_paper


def get_config() -> ConfigDict:
    return mgfpn_paper("fcos", "resnet101", "fpn")
