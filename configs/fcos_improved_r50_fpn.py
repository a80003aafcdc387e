"""FCOS with centre sampling and GIoU, on ResNet-50 and FPN. Its authors report 38.7 AP."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import one_x


def get_config() -> ConfigDict:
    return one_x("fcos_improved", "resnet50", "fpn")
