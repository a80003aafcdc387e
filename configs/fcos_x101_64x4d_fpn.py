"""FCOS with FPN on ResNeXt-101 64x4d, on COCO 2017. The MGFPN paper reports 43.2 AP."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import mgfpn_paper


def get_config() -> ConfigDict:
    return mgfpn_paper("fcos", "resnext101_64x4d", "fpn")
