"""The step, compiled ahead for every canvas of a run."""

import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from mrfpn_jax.console import say
from mrfpn_jax.devices import Devices, release_memory
from mrfpn_jax.garbage import without_collection
from mrfpn_jax.hardware import host_memory
from mrfpn_jax.models.detectors.base import Detector
from mrfpn_jax.structures import Batch
from mrfpn_jax.training.packing import Packing
from mrfpn_jax.training.state import State, state_shapes
from mrfpn_jax.training.step import Metrics, jit_train_step

_COMPILES_AT_A_TIME = 4


class CompiledStep:
    """Compiles in the background, from `start` until `wait`."""

    def __init__(
        self, detector: Detector, packing: Packing, config: ConfigDict, devices: Devices
    ) -> None:
        self._config, self._devices = config, devices
        self._step = jit_train_step(detector, packing, config.train, devices)
        self._state = state_shapes(packing, config.train)
        self._programs: dict[tuple[int, ...], Future[Any]] = {}
        self._started = 0.0

    def start(self, example: Batch, shapes: list[tuple[int, int]]) -> None:
        say(f"Compiling the training step for {', '.join(f'{h}x{w}' for h, w in shapes)}...")
        release_memory()
        self._started, size = time.perf_counter(), self._config.train.batch_size
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), example)
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _COMPILES_AT_A_TIME))
        for shape in shapes:
            batch = like._replace(images=jax.ShapeDtypeStruct((size, *shape, 3), np.uint8))
            with without_collection():
                lowered = self._step.lower(self._state, batch, np.uint32(0), np.int32(0))
            options = self._devices.options_for(batch.images.shape, self._config.model.backbone)
            self._programs[shape] = pool.submit(lowered.compile, options)
        pool.shutdown(wait=False)

    def wait(self) -> None:
        for program in self._programs.values():
            self._require_memory(program.result())
        if self._programs:
            say(f"Compiled in {time.perf_counter() - self._started:.1f} s")

    def _require_memory(self, program: Any) -> None:
        """An accelerator refuses what it cannot hold. A host would kill the run without a word."""
        if self._devices.is_cpu:
            sizes = program.memory_analysis()
            each = sizes.temp_size_in_bytes + sizes.argument_size_in_bytes
            if (needed := each * jax.local_device_count()) > (memory := host_memory()):
                raise MemoryError(f"a step needs {needed / 1e9:.1f} GB of {memory / 1e9:.1f}")

    def __call__(self, state: State, batch: Batch, *rest: Any) -> tuple[State, Metrics]:
        return self._programs[batch.images.shape[1:3]].result()(state, batch, *rest)
