"""Trying out a user's own neck: that it keeps the contract, and what it computes."""

import inspect
import traceback
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from mrfpn_jax.config.parts import NECKS
from mrfpn_jax.errors import UserError
from mrfpn_jax.models.build import build_detector

# Level 5 is 5x7, so that the levels above do not halve exactly.
_IMAGES = jax.ShapeDtypeStruct((2, 160, 224, 3), np.float32)
_TOP_LEVEL = 7


def probe_neck(config: ConfigDict) -> tuple[float, ...]:
    """Its weight count and a few figures of its outputs, for seeded weights and inputs.

    They tell whether a run's neck is still the same, however its code has been moved or tidied.
    """
    name = config.model.neck.name
    if name in NECKS:
        return ()
    detector, key, random = build_detector(config), jax.random.key(0), np.random.RandomState(0)
    pyramid, _ = jax.eval_shape(detector.backbone.init_with_output, key, _IMAGES)

    def run(variables: Any, pyramid: Any) -> Any:
        keys, mutable = {"dropout": key}, ["batch_stats"]
        return detector.neck.apply(variables, pyramid, True, rngs=keys, mutable=mutable)[0]

    try:
        variables = jax.eval_shape(lambda x: detector.neck.init(key, x, False), pyramid)
        outputs = jax.eval_shape(run, variables, pyramid)
    except Exception as error:  # anything that the user's code raises
        raise UserError(
            f"The neck {name} failed, called as neck(pyramid, train) with levels "
            f"{ {level: x.shape for level, x in pyramid.items()} }:\n"
            f"{_users_line(error, config.model.neck.module)}{type(error).__name__}: {error}"
        ) from error
    _check_outputs(name, outputs, min(pyramid))
    if others := variables.keys() - {"params", "batch_stats"}:
        raise UserError(f'The neck {name} may keep "params" and "batch_stats", but not {others}.')

    def filled(x: Any) -> np.ndarray:
        if x.ndim < 2:  # positive, as a variance must be
            return random.uniform(0.5, 1.5, x.shape).astype("f")
        return random.normal(0, (x.size / x.shape[-1]) ** -0.5, x.shape).astype("f")

    inputs = {level: random.normal(size=x.shape).astype("f") for level, x in pyramid.items()}
    with jax.default_matmul_precision("highest"):
        outputs = jax.device_get(jax.jit(run)(jax.tree.map(filled, variables), inputs))
    figures = [float(sum(x.size for x in jax.tree.leaves(variables)))]
    for x in outputs.values():
        norm = float(np.linalg.norm(x))
        figures += [norm, (x * random.standard_normal(x.shape)).sum() / (norm or 1)]
    return tuple(map(float, np.nan_to_num(figures)))


def _users_line(error: Exception, module: type) -> str:
    methods = (inspect.unwrap(member) for member in vars(module).values() if callable(member))
    files = {method.__code__.co_filename for method in methods if inspect.isfunction(method)}
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in files]
    return f"{frames[-1].filename}, line {frames[-1].lineno}: " if frames else ""


def _check_outputs(name: str, outputs: Any, finest: int) -> None:
    levels = set(range(finest, _TOP_LEVEL + 1))
    if not isinstance(outputs, Mapping) or not outputs or not set(outputs) <= levels:
        raise UserError(
            f"The neck {name} must return a dict from levels, {finest} to 7, to NHWC maps."
        )
    batch, height, width, _ = _IMAGES.shape
    channels = outputs[min(outputs)].shape[-1]
    for level, x in outputs.items():
        if x.shape != (wanted := (batch, -(-height >> level), -(-width >> level), channels)):
            raise UserError(
                f"The neck {name} gave level {level} the shape {x.shape} for {height}x{width} "
                f"images, not {wanted}. Level n has stride 2**n, and all have one width."
            )
