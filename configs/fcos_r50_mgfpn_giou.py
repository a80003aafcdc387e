"""FCOS with MGFPN and the GIoU loss on ResNet-50. The MGFPN paper reports 37.7 AP."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import mgfpn_paper


def get_config() -> ConfigDict:
    config = mgfpn_paper("fcos", "resnet50", "mgfpn")
    config.model.head.box_loss = "giou"
    return config
