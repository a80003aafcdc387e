"""ATSS with FPN on ResNet-50, on COCO 2017. Its authors report 39.3 AP."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import one_x


def get_config() -> ConfigDict:
    return one_x("atss", "resnet50", "fpn")
