"""RetinaNet with FPN on ResNet-50, on COCO 2017. detectron2 reports 37.4 AP."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import one_x


def get_config() -> ConfigDict:
    return one_x("retinanet", "resnet50", "fpn")
