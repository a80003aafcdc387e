"""A model's `detect`, compiled once for each canvas."""

import functools
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

import mrfpn_jax
from mrfpn_jax.config.keys import flatten
from mrfpn_jax.config.parts import NECKS
from mrfpn_jax.data.cache import cached, sources_digest
from mrfpn_jax.devices import Devices
from mrfpn_jax.garbage import without_collection
from mrfpn_jax.runs import library_versions
from mrfpn_jax.structures import Detections, Tensor, Tree
from mrfpn_jax.trained.model import Trained

# A CPU is as busy with one image as with many.
_ACCELERATOR_BATCH = 8


def detect_function(config: ConfigDict, dtype: Any) -> Any:
    """(variables, images, sizes) to a dict of the outputs of `Detections` that the model has."""
    from mrfpn_jax.models.build import build_detector  # a cached program needs no model

    detector = build_detector(config, dtype)

    def detect(variables: Tree, images: Tensor, sizes: Tensor) -> dict[str, Tensor]:
        found: Any = detector.apply(variables, images, sizes, method="detect")
        return {name: x for name, x in found._asdict().items() if x is not None}

    return detect


def input_shapes(batch: Any, canvas: tuple[int, ...]) -> tuple[Any, Any]:
    like = jax.ShapeDtypeStruct
    return like((batch, *canvas, 3), np.uint8), like((batch, 2), np.int32)


class Program:
    """It runs on the first device."""

    def __init__(self, model: Trained, batch_size: int | None = None) -> None:
        self._config, self.devices = model.config, Devices(model.config.train.precision)
        self.batch_size = batch_size or (1 if self.devices.is_cpu else _ACCELERATOR_BATCH)
        self._variables = jax.device_put(model.variables)
        self._compiled: dict[tuple[int, ...], Any] = {}

    def __call__(self, images: list[np.ndarray], sizes: list[np.ndarray]) -> Detections:
        """For at most a batch of one canvas. The results stay on the device."""
        canvas, spare = images[0].shape[:2], self.batch_size - len(images)
        if canvas not in self._compiled:
            self._compiled[canvas] = self._compile(canvas)
        batch = (np.stack(x + [np.zeros_like(x[0])] * spare) for x in (images, sizes))
        return Detections(**self._compiled[canvas](self._variables, *batch))

    @without_collection()
    def _compile(self, canvas: tuple[int, ...]) -> Any:
        """Tracing takes longer than loading from JAX's own cache, so the trace is cached too."""
        config, dtype = self._config, self.devices.dtype
        arguments = self._variables, *input_shapes(self.batch_size, canvas)

        def traced() -> bytes:
            exported = jax.export.export(jax.jit(detect_function(config, dtype)))(*arguments)
            return bytes(exported.serialize())

        if config.model.neck.name in NECKS:
            shapes = [x.shape for x in jax.tree.leaves(arguments)]
            settings = [flatten(config.model), flatten(config.eval), str(self.devices)]
            place = json.dumps([settings, shapes], sort_keys=True)
            stored = cached("trace", place, _code_digest(), bytes, traced)
            function = jax.export.deserialize(bytearray(stored)).call
        else:  # we cannot tell when a user's code has changed
            function = detect_function(config, dtype)
        jitted = jax.jit(function, compiler_options=self.devices.compiler_options)
        return jitted.lower(*arguments).compile()


@functools.cache
def _code_digest() -> bytes:
    settings = [jax.config.values[x] for x in ("jax_default_matmul_precision", "jax_enable_x64")]
    environment = json.dumps([library_versions(), settings]).encode()
    return environment + sources_digest(Path(mrfpn_jax.__file__).parent)
