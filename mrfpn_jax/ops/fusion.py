"""Keeping XLA:CPU from fusing what it would then compute many times over."""

from collections.abc import Callable
from functools import partial

import jax
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata


def isolated(function: Callable[..., Array], *arguments: Array) -> Array:
    """Calls `function` as a loop of its own.

    Otherwise XLA fuses in whatever produced the arguments and repeats that for every use,
    up to ten times slower. `optimization_barrier` does not stop it on every jax version.
    It must not sum over a sharded batch: XLA does not order such a call's all-reduces.
    """
    return set_xla_metadata(jax.jit(function)(*arguments), inlineable="false")


def stored(x: Array) -> Array:
    """The same array, written to memory before anything reads it."""
    return isolated(lambda same: same, x)


def isolated_on_cpu(function: Callable[..., Array], *arguments: Array) -> Array:
    return lax.platform_dependent(*arguments, cpu=partial(isolated, function), default=function)
