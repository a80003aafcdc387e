"""EfficientDet-D6 on COCO 2017, on the MRFPN paper's schedule."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import efficientdet


def get_config() -> ConfigDict:
    return efficientdet(6)
