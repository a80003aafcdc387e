"""MRFPN-D1 on VOC 2007 + 2012 trainval, scored at home on VOC 2007 test."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import mrfpn, on_voc


def get_config() -> ConfigDict:
    return on_voc(mrfpn(1), recipe="07+12")
