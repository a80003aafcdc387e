"""The model as one StableHLO program, with its weights inside and only plain operations."""

from typing import Any

import jax
import jax.numpy as jnp

from mrfpn_jax.prediction.program import detect_function, input_shapes
from mrfpn_jax.structures import Tensor
from mrfpn_jax.trained.model import Trained


def _plain(function: Any, *shapes: Any) -> jax.export.Exported:
    """Lowered as for a TPU, it has none of our CPU lowerings, and so runs anywhere."""
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    # The source locations would name this machine's folders.
    usual = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        with jax.default_matmul_precision("highest"):
            exporter = jax.export.export(
                jax.jit(function), platforms=["tpu"], disabled_checks=anywhere
            )
            return exporter(*shapes)
    finally:
        jax.config.update("jax_traceback_in_locations_limit", usual)


def with_weights_as_inputs(
    model: Trained, canvas: tuple[int, int], batch: int
) -> jax.export.Exported:
    detect = detect_function(model.config, jnp.float32)
    return _plain(detect, model.variables, *input_shapes(batch, canvas))


def encoded(model: Trained, canvas: tuple[int, int], batch: int | None) -> bytes:
    """With no `batch`, it takes any number of images, one after the other."""
    detect, variables = detect_function(model.config, jnp.float32), model.variables

    def whole(images: Tensor, sizes: Tensor) -> dict[str, Tensor]:
        if batch:
            return detect(variables, images, sizes)
        each = images[:, None], sizes[:, None]
        found = jax.lax.map(lambda one: detect(variables, *one), each)
        return {name: x[:, 0] for name, x in found.items()}

    count = batch or jax.export.symbolic_shape("batch")[0]
    return bytes(_plain(whole, *input_shapes(count, canvas)).serialize())


def runner(contents: bytes) -> Any:
    return jax.jit(jax.export.deserialize(bytearray(contents)).call)
