"""MRFPN-D2 on COCO 2017. The paper reports 37.2 AP."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import mrfpn


def get_config() -> ConfigDict:
    return mrfpn(2)
