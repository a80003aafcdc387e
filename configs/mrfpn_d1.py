"""MRFPN-D1 on COCO 2017. The paper reports 38.9 AP."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import mrfpn


def get_config() -> ConfigDict:
    return mrfpn(1)
