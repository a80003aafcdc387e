"""The smallest real MRFPN. As a script, it takes a few steps on however many devices there are."""

import json
import re

import jax
import numpy as np

import mrfpn_jax
from mrfpn_jax.config.derived import derive_schedule
from mrfpn_jax.config.keys import fill_unset, override
from mrfpn_jax.config.validation import validated
from mrfpn_jax.data.augment import Augmentation
from mrfpn_jax.data.loader import TrainingImages, plan
from mrfpn_jax.data.sources import shapes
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
    fill_unset(config, {**CONVENTIONS, "model.num_classes": 3, "eval.max_detections": 100})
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


def float64_steps(count):
    """Their losses, and the compiled step's collectives. Rounding is too small to grow here."""
    jax.config.update("jax_enable_x64", True)
    config, devices = tiny_config(), Devices()
    detector = build_detector(config, np.float64)
    packing, random = Packing(detector), np.random.default_rng(0)
    model = packing.pack(jax.tree.map(lambda x: random.uniform(-0.5, 0.5, x.shape), packing.shapes))
    state = devices.replicate(initial_state(model, config.train))
    images = TrainingImages(shapes.source().splits["val"](), (128, 128), Augmentation((1, 2)))
    examples = images.examples(plan(128, seed=0), max_objects=8)
    batches, seed = examples.batch(config.train.batch_size), np.uint32(0)
    step = jit_train_step(detector, packing, config.train, devices)
    step = step.lower(state, batches[0], seed, np.int32(0)).compile()
    losses = []
    for number in range(count):
        state, metrics = step(state, devices.shard(batches[number]), seed, np.int32(number))
        assert metrics.applied
        losses.append(float(sum(metrics.losses.values())))
    pattern = r"= (.*?) (all-\w+|all-to-all|collective-\w+|reduce-scatter)(?:-start)?\("
    return losses, re.findall(pattern, step.as_text())


if __name__ == "__main__":
    print(json.dumps(float64_steps(6)))
