"""The smallest real MRFPN. Run as a script, it prints the collectives of its compiled step."""

import json
import re

import jax
import numpy as np

import mrfpn_jax
from mrfpn_jax.config.derived import derive_schedule
from mrfpn_jax.config.keys import fill_unset, override
from mrfpn_jax.config.validation import validated
from mrfpn_jax.devices import Devices
from mrfpn_jax.models.build import build_detector
from mrfpn_jax.structures import Batch
from mrfpn_jax.training.packing import Packing
from mrfpn_jax.training.state import initial_state
from mrfpn_jax.training.step import jit_train_step
from mrfpn_jax.weights.timm import CONVENTIONS

SETTINGS = {
    "model.neck.width": 16,
    "model.neck.cells": 1,
    "model.head.depth": 1,
    "model.stochastic_depth": 0.5,
    "train.batch_size": 12,
    "train.steps": 24,
    "train.log_every": 1,
    "eval.every": 16,
}


def tiny_config():
    config = mrfpn_jax.get_config("quickstart")
    override(config, SETTINGS)
    fill_unset(config, {**CONVENTIONS, "model.num_classes": 3})
    derive_schedule(config, images=2048)
    return validated(config)


def blank_batch(size):
    return Batch(
        images=np.zeros((size, 128, 128, 3), np.uint8),
        sizes=np.full((size, 2), 128, np.int32),
        boxes=np.zeros((size, 8, 4), np.float32),
        labels=np.zeros((size, 8), np.int32),
        valid=np.zeros((size, 8), bool),
    )


if __name__ == "__main__":
    config, devices = tiny_config(), Devices()
    detector = build_detector(config)
    packing = Packing(detector)
    state = jax.eval_shape(lambda v: initial_state(packing.pack(v), config.train), packing.shapes)
    step = jit_train_step(detector, packing, config.train, devices)
    text = step.lower(state, blank_batch(12), np.uint32(0), np.int32(0)).compile().as_text()
    pattern = r"= (.*?) (all-\w+|all-to-all|collective-\w+|reduce-scatter)(?:-start)?\("
    print(json.dumps(re.findall(pattern, text)))
