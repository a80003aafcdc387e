"""FCOS with MGFPN on ResNeXt-101 32x8d, on COCO 2017. The MGFPN paper reports 43.4 AP."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import mgfpn_paper


def get_config() -> ConfigDict:
    return mgfpn_paper("fcos", "resnext101_32x8d", "mgfpn")
