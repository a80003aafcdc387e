"""FCOS with MGFPN on MobileNetV2, on COCO 2017. The MGFPN paper reports 33.2 AP."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import mgfpn_paper


def get_config() -> ConfigDict:
    return mgfpn_paper("fcos", "mobilenetv2", "mgfpn")
