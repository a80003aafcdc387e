"""FCOS with MGFPN on ResNet-101, on COCO 2017. The MGFPN paper reports 42.4 AP."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import mgfpn_paper


def get_config() -> ConfigDict:
    return mgfpn_paper("fcos", "resnet101", "mgfpn")
