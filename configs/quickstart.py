"""A small MRFPN that learns generated shapes from scratch in minutes, with no download."""

from ml_collections import ConfigDict

from mrfpn_jax.config.defaults import mrfpn


def get_config() -> ConfigDict:
    config = mrfpn(0)
    config.data.source = "shapes"
    config.data.image_size = 128
    config.model.pretrained = False
    config.train.optimizer = "adamw"
    config.train.learning_rate = 4e-3
    config.train.epochs = 3
    return config
