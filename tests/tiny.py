"""The smallest real detectors. As a script, it takes a few steps on all the devices there are."""

import json

import jax
import numpy as np

import mrfpn_jax
from benchmarks.scaling import collectives
from mrfpn_jax.config.derived import derive_schedule
from mrfpn_jax.config.keys import fill_unset, override
from mrfpn_jax.config.validation import validated
from mrfpn_jax.data.augment import Augmentation
from mrfpn_jax.data.loader import TrainingImages
from mrfpn_jax.data.plan import Plan
from mrfpn_jax.data.sources import shapes
from mrfpn_jax.devices import Devices
from mrfpn_jax.mask_patches import SIDE
from mrfpn_jax.models.backbones import resnet
from mrfpn_jax.models.backbones.efficientnet import EfficientNet, MobileNetV2
from mrfpn_jax.models.build import build_detector
from mrfpn_jax.structures import Batch
from mrfpn_jax.training.packing import Packing
from mrfpn_jax.training.state import initial_state, state_shapes
from mrfpn_jax.training.step import jit_train_step
from mrfpn_jax.weights.timm import default_conventions
from tests.helpers import fixed_priorities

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


def tiny_config(settings=SETTINGS):
    config = mrfpn_jax.get_config("quickstart")
    override(config, settings)
    fill_unset(config, {"model.num_classes": 3, "eval.max_detections": 100})
    fill_unset(config, default_conventions(config.model.backbone))
    derive_schedule(config, images=2048)
    return validated(config)


def combined(backbone, neck, head, **more):
    names = {"model.backbone": backbone, "model.neck.name": neck, "model.head.name": head}
    more = {key.replace("__", "."): value for key, value in more.items()}
    return tiny_config(SETTINGS | {"model.stochastic_depth": 0} | names | more)


def shrink_backbones(monkeypatch):
    """One narrow block a stage, since compiling takes time by the layer."""
    monkeypatch.setattr(resnet, "_STEM_WIDTH", 8)
    for name, (_, groups, width) in resnet.LAYOUTS.items():
        monkeypatch.setitem(resnet.LAYOUTS, name, ((1, 1, 1, 1), min(groups, 2), min(width, 4)))
    for family in (EfficientNet, MobileNetV2):
        halving = enumerate(stage for stage in family.stages if stage.stride > 1)
        stages = tuple(x._replace(blocks=1, features=32 << n, expansion=2) for n, x in halving)
        monkeypatch.setattr(family, "stages", stages)


def sample_in_a_fixed_order(monkeypatch):
    def priorities(_, shape):
        return np.broadcast_to(fixed_priorities(shape[1]), shape)

    monkeypatch.setattr("mrfpn_jax.ops.sampling.priorities", priorities)


def one_step(config, batch, dtype=np.float32):
    """The variables before and after, and the metrics."""
    detector, devices = build_detector(config, dtype), Devices()
    devices.compiler_options = {"xla_backend_optimization_level": 0}
    packing = Packing(detector)
    before = jax.tree.map(dtype, random_variables(packing.shapes))
    state = devices.replicate(initial_state(packing.pack(before), config.train))
    step = jit_train_step(detector, packing, config.train, devices)
    state, metrics = jax.device_get(step(state, batch, np.uint32(0), np.int32(0)))
    assert metrics.applied
    return before, packing.unpack(state.model), metrics


def exported_step(config, platforms, dtype):
    detector, devices = build_detector(config, dtype), Devices()
    packing = Packing(detector)
    state = state_shapes(packing, config.train)
    step = jit_train_step(detector, packing, config.train, devices)
    return jax.export.export(step, platforms=platforms)(
        state, blank_batch(devices.count, with_masks=True), np.uint32(0), np.int32(0)
    )


def blank_batch(size, slots=8, with_masks=False):
    return Batch(
        images=np.zeros((size, 128, 128, 3), np.uint8),
        sizes=np.full((size, 2), 128, np.int32),
        boxes=np.zeros((size, slots, 4), np.float32),
        labels=np.zeros((size, slots), np.int32),
        valid=np.zeros((size, slots), bool),
        masks=np.zeros((size, slots, SIDE, SIDE // 8), np.uint8) if with_masks else None,
    )


def shapes_batch(size):
    split = shapes.source().splits["val"]()
    draws = Plan(split.sizes, (128, 128), size, seed=0, steps=1).draws()
    images = TrainingImages(split, (128, 128), Augmentation((1, 2)))
    return images.examples(draws, 8, with_masks=True).batch(size)[0]


def random_variables(shapes, seed=0):
    """Quicker than compiling the initialisers, and no weight is 0."""
    random = np.random.default_rng(seed)

    def draw(path, leaf):
        if leaf.ndim > 1:
            gain = 0.1 if "head" in path[1].key else 1
            spread = gain * (leaf.size / leaf.shape[-1]) ** -0.5
            return random.standard_normal(leaf.shape, np.float32) * np.float32(spread)
        low = 0.5 if path[-1].key in ("var", "scale", "fusion") else -0.25
        return random.uniform(low, low + 0.5, leaf.shape).astype("f")

    return jax.tree.map_with_path(draw, shapes)


def float64_steps(count):
    """Their losses, and the compiled step's collectives. Rounding is too small to grow here."""
    jax.config.update("jax_enable_x64", True)
    config, devices = tiny_config(), Devices()
    detector = build_detector(config, np.float64)
    packing, random = Packing(detector), np.random.default_rng(0)
    model = packing.pack(jax.tree.map(lambda x: random.uniform(-0.5, 0.5, x.shape), packing.shapes))
    state = devices.replicate(initial_state(model, config.train))
    split = shapes.source().splits["val"]()
    draws = Plan(split.sizes, (128, 128), config.train.batch_size, 0, count).draws()
    examples = TrainingImages(split, (128, 128), Augmentation((1, 2))).examples(draws, 8)
    batches, seed = examples.batch(config.train.batch_size), np.uint32(0)
    step = jit_train_step(detector, packing, config.train, devices)
    step = step.lower(state, batches[0], seed, np.int32(0)).compile()
    losses = []
    for number in range(count):
        state, metrics = step(state, devices.shard(batches[number]), seed, np.int32(number))
        assert metrics.applied
        losses.append(float(sum(metrics.losses.values())))
    return losses, collectives(step.as_text())


if __name__ == "__main__":
    print(json.dumps(float64_steps(6)))
