"""The MRFPN paper's D1 baseline, for the VOC 2012 test server. It reports 76.4 mAP."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import efficientdet, on_voc


def get_config() -> ConfigDict:
    return on_voc(efficientdet(1))
