"""MRFPN-D1 on all labelled VOC images, for the 2012 test server. The paper reports 81.8 mAP."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import mrfpn, on_voc


def get_config() -> ConfigDict:
    return on_voc(mrfpn(1))
