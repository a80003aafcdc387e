"""MRFPN's channel allocation module. It has no parameters."""

from typing import Literal

import jax
from jax import Array

from mrfpn_jax.models.layers import Pyramid
from mrfpn_jax.ops.normalization import at_least_float32
from mrfpn_jax.ops.resize import global_max_pool, resize

Pooling = Literal["none", "max", "avg", "avg+max"]
CHANNEL_WEIGHTS = "channel_weights"  # a collection that gets them, if it is mutable


def balanced_map(pyramid: Pyramid) -> Array:
    """The mean of all levels at the size of the middle one (the finer, if there are two)."""
    middle = sorted(pyramid)[(len(pyramid) - 1) // 2]
    first, *rest = (resize(x, pyramid[middle].shape[1:3]) for x in pyramid.values())
    return sum(rest, first) / len(pyramid)


def channel_weights(balanced: Array, pooling: Pooling) -> Array:
    """M, [B, 1, 1, C]."""
    wide = at_least_float32(balanced)
    pools = {"avg": wide.mean((1, 2), keepdims=True), "max": global_max_pool(wide)}
    return jax.nn.sigmoid(sum(pools[name] for name in pooling.split("+")))


def allocate_channels(fused: Pyramid, residual: Pyramid, pooling: Pooling = "avg+max") -> Pyramid:
    """Eq. 4, P = M * N + N: `residual` is N, and M pools the balanced map of `fused`."""
    balanced = balanced_map(fused)
    if pooling == "none":
        return {level: x + resize(balanced, x.shape[1:3]) for level, x in residual.items()}
    attention = channel_weights(balanced, pooling)
    return {level: x * (1 + attention).astype(x.dtype) for level, x in residual.items()}
