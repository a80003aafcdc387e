"""Our side of a benchmark: the step and the detection that `train` and `eval` run, or a part."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from benchmarks.jobs import Job, inputs
from benchmarks.worker import Side, peak_host_bytes, serve
from mrfpn_jax.config.derived import derive_schedule
from mrfpn_jax.devices import Devices, release_memory
from mrfpn_jax.evaluation.evaluator import jit_detect
from mrfpn_jax.evaluation.pasting import pasted
from mrfpn_jax.garbage import without_collection
from mrfpn_jax.mask_patches import SIDE
from mrfpn_jax.models.backbones.resnet import LAYOUTS, ResNet
from mrfpn_jax.models.build import build_detector
from mrfpn_jax.models.necks.mgfpn import MGConv
from mrfpn_jax.models.variables import initial_variables
from mrfpn_jax.structures import Batch, Tree
from mrfpn_jax.training.packing import Packing
from mrfpn_jax.training.state import initial_state
from mrfpn_jax.training.step import jit_train_step
from mrfpn_jax.weights.effdet import import_effdet
from mrfpn_jax.weights.torchvision import import_torchvision

OBJECT_SLOTS = 96  # COCO's padded maximum
# It compiles, and returns what is timed.
Compile = Callable[[], Callable[[], object]]


def _peers_model(job: Job, weights: str, variant: str) -> tuple[ConfigDict, Tree]:
    if job.peer == "effdet":
        config, variables = import_effdet(weights, f"efficientdet_{job.model}")
        config.model.stochastic_depth = 0.2
    else:
        config, variables = import_torchvision(weights)
        config.eval.max_detections = 100
    variant, _, remat = variant.partition(", ")
    config.train.update(steps=100_000, learning_rate=1e-4, remat=bool(remat))
    derive_schedule(config, images=100_000)
    if (neck := "mgfpn" if job.model.endswith("mgfpn") else variant) in ("mrfpn", "mgfpn"):
        config.model.neck.name = neck
        backbone = {kind: tree["backbone"] for kind, tree in variables.items()}
        for kind, tree in initial_variables(build_detector(config), 0, backbone).items():
            variables[kind] |= {"neck": tree["neck"]} if "neck" in tree else {}
    return config, variables


def _detector(job: Job, config: ConfigDict, variables: Tree, devices: Devices) -> Compile:
    detector, (images, boxes, labels) = build_detector(config, devices.dtype), inputs(job)
    spare = ((0, 0), (0, max(OBJECT_SLOTS - job.objects, 0)))
    patches = np.full((*labels.shape, SIDE, SIDE // 8), 0b11110000, np.uint8)
    batch = devices.shard(
        Batch(
            images=images,
            sizes=np.tile(np.array([job.height, job.width], np.int32), (job.batch, 1)),
            boxes=np.pad(boxes, (*spare, (0, 0))),
            labels=np.pad(labels, spare),
            valid=np.pad(np.ones_like(labels, bool), spare),
            masks=np.pad(patches, (*spare, (0, 0), (0, 0)))
            if detector.scored_on == "masks"
            else None,
        )
    )

    def train() -> Callable[[], object]:
        packing, seed, count = Packing(detector), np.uint32(0), itertools.count()
        state = devices.replicate(initial_state(packing.pack(variables), config.train))
        variables.clear()
        step = jit_train_step(detector, packing, config.train, devices)
        options = devices.options_for(images.shape, config.model.backbone)
        step = step.lower(state, batch, seed, np.int32(0)).compile(options)

        def run() -> None:
            nonlocal state
            state, metrics = step(state, batch, seed, np.int32(next(count)))
            assert metrics.applied

        return run

    def predict() -> Callable[[], object]:
        arguments = (devices.replicate(variables), batch.images, batch.sizes)
        detect = jit_detect(detector, devices).lower(*arguments).compile()

        def run() -> None:
            found = jax.device_get(detect(*arguments))
            if found.masks is not None:
                assert found.valid.all()
                for mask, box in zip(
                    found.masks[found.valid], found.boxes[found.valid], strict=True
                ):
                    pasted(mask, box, (job.height, job.width))

        return run

    return train if job.task == "train" else predict


def _part(job: Job, devices: Devices) -> Compile:
    is_block, random = job.model == "mgconv", np.random.default_rng(0)
    module: nn.Module = MGConv()
    if not is_block:
        blocks, groups, width = LAYOUTS[job.model]
        module = ResNet(
            blocks=blocks, groups=groups, group_width=width, freeze_bn=True, frozen_stages=2
        )
    shape = (job.batch, job.height, job.width, job.classes if is_block else 3)
    x = random.standard_normal(shape, np.float32).astype(devices.dtype)
    variables = jax.jit(module.init)(jax.random.key(0), x)
    outputs = jax.eval_shape(module.apply, variables, x)
    cotangents = jax.tree.map(lambda y: random.standard_normal(y.shape).astype(y.dtype), outputs)

    def gradients(variables: Tree, x: Any, cotangents: Tree) -> Tree:
        def forward(params: Tree, x: Any) -> Tree:
            return module.apply({**variables, "params": params}, x)

        y, backward = jax.vjp(forward, variables["params"], x)
        dparams, dx = backward(cotangents)
        if isinstance(module, ResNet):
            return y, [g for path, g in flatten_dict(dparams).items() if not module.is_frozen(path)]
        return y, dparams, dx

    def compile_it() -> Callable[[], object]:
        function = gradients if job.task == "train" else lambda v, x, _: module.apply(v, x)
        arguments = devices.replicate((variables, x, cotangents))
        jitted = jax.jit(function, compiler_options=devices.compiler_options)
        compiled = jitted.lower(*arguments).compile()
        return lambda: jax.block_until_ready(compiled(*arguments))

    return compile_it


def main() -> None:
    job, _, precision, variant, weights = Side.of_this_process()
    jax.config.update("jax_enable_compilation_cache", False)  # so that the compile time is cold
    devices = Devices(precision)
    if job.peer in ("effdet", "torchvision"):
        compile_it = _detector(job, *_peers_model(job, weights, variant), devices)
    else:
        compile_it = _part(job, devices)
    release_memory()
    started = time.perf_counter()
    with without_collection():
        run = compile_it()
    compile_seconds = time.perf_counter() - started
    with devices.reusing_memory():
        for _ in range(2):
            run()
        on_device = jax.devices()[0].memory_stats()
        peak = on_device["peak_bytes_in_use"] if on_device else peak_host_bytes()
        serve(run, compile_seconds=compile_seconds, peak_bytes=peak)


if __name__ == "__main__":
    main()
