"""The MRFPN paper's D2 baseline, for the VOC 2012 test server. It reports 78.3 mAP."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import efficientdet, on_voc


def get_config() -> ConfigDict:
    return on_voc(efficientdet(2))
