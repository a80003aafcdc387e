"""Our side of a benchmark: the step and the detection that `train` and `eval` run."""

import itertools
import time

import jax
import numpy as np

from benchmarks.worker import OBJECT_SLOTS, OBJECTS, inputs, read_arguments, serve
from mrfpn_jax.config.derived import derive_schedule
from mrfpn_jax.devices import Devices, release_memory
from mrfpn_jax.evaluation.evaluator import jit_detect
from mrfpn_jax.models.build import build_detector
from mrfpn_jax.models.variables import initial_variables
from mrfpn_jax.structures import Batch
from mrfpn_jax.training.packing import Packing
from mrfpn_jax.training.state import initial_state
from mrfpn_jax.training.step import jit_train_step
from mrfpn_jax.weights.effdet import import_effdet


def main() -> None:
    job, weights, variant = read_arguments()
    jax.config.update("jax_enable_compilation_cache", False)  # so that the compile time is cold
    devices = Devices("float32")
    config, variables = import_effdet(weights, f"efficientdet_d{job.size}")
    config.model.stochastic_depth = 0.2
    config.train.update(steps=100_000, learning_rate=1e-4)
    derive_schedule(config, images=100_000)
    if variant == "mrfpn":
        config.model.neck.update(skip="coarser", cam=True)
    detector = build_detector(config)
    if variant == "mrfpn":
        # effdet has weights for all but the neck.
        fresh = initial_variables(detector, 0, {k: v["backbone"] for k, v in variables.items()})
        variables = {
            kind: {**tree, "neck": fresh[kind]["neck"]} for kind, tree in variables.items()
        }

    images, boxes, labels = inputs(job)
    spare = ((0, 0), (0, OBJECT_SLOTS - OBJECTS))
    batch = Batch(
        images=images,
        sizes=np.full((job.batch, 2), job.side, np.int32),
        boxes=np.pad(boxes, (*spare, (0, 0))),
        labels=np.pad(labels, spare),
        valid=np.pad(np.ones_like(labels, bool), spare),
    )
    batch, started = devices.shard(batch), time.perf_counter()
    release_memory()
    if job.task == "train":
        packing, seed, count = Packing(detector), np.uint32(0), itertools.count()
        state = devices.replicate(initial_state(packing.pack(variables), config.train))
        step = jit_train_step(detector, packing, config.train, devices)
        step = step.lower(state, batch, seed, np.int32(0)).compile()

        def run() -> None:
            nonlocal state
            state, metrics = step(state, batch, seed, np.int32(next(count)))
            assert metrics.applied
    else:
        arguments = (devices.replicate(variables), batch.images, batch.sizes)
        detect = jit_detect(detector, devices).lower(*arguments).compile()

        def run() -> None:
            jax.device_get(detect(*arguments))

    compile_seconds = time.perf_counter() - started
    with devices.reusing_memory():
        serve(run, compile_seconds=compile_seconds)


if __name__ == "__main__":
    main()
