"""A config file for whole runs that compile in seconds: one narrow block to each backbone stage."""

import pytest

import mrfpn_jax
from mrfpn_jax.config.keys import override
from tests.tiny import SETTINGS, shrink_backbones


def get_config():
    shrink_backbones(pytest.MonkeyPatch())
    config = mrfpn_jax.get_config("quickstart")
    override(config, SETTINGS)
    return config
