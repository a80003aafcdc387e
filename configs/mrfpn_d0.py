"""MRFPN-D0 on COCO 2017. The paper has no D0: this is its recipe at the smallest size."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import mrfpn


def get_config() -> ConfigDict:
    return mrfpn(0)
