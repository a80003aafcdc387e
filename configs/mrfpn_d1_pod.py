"""MRFPN-D1 on COCO 2017 for 32 to 128 chips: EfficientDet's batch of 128, at a rate of 0.16."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import mrfpn


def get_config() -> ConfigDict:
    config = mrfpn(1)
    config.train.batch_size = 128
    return config
