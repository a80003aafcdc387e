"""One convolution, dense, grouped or depthwise: XLA's own on accelerators, ours on the CPU.

A kernel is [k, k, C / groups, outputs], so its shape gives the group count.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mrfpn_jax.ops.convolution import depthwise, patches, pointwise, spectral, winograd
from mrfpn_jax.ops.convolution.common import Gradients, Kernels
from mrfpn_jax.ops.imagewise import imagewise
from mrfpn_jax.ops.normalization import at_least_float32
from mrfpn_jax.ops.padding import Padding, window_pads

# Below these, Winograd's transforms cost more than they save.
_FEWEST_PIXELS, _FEWEST_CHANNELS = 512, 32


def convolve(x: Array, kernel: Array, stride: int = 1, padding: Padding = "same") -> Array:
    """`x` [B, H, W, C] under an odd, square `kernel`: ceil(size / stride) rows and columns."""
    return _convolve(x, (kernel,), stride, padding)


def mixed_convolve(x: Array, kernels: Sequence[Array]) -> Array:
    """The outputs of all `kernels` at stride 1, joined. Large ones share their work on `x`."""
    outputs = []
    for are_large, run in groupby(kernels, lambda kernel: len(kernel) > 3):
        alike = tuple(run)
        lots = [alike] if are_large else [(kernel,) for kernel in alike]
        outputs += [_convolve(x, lot, 1, "same") for lot in lots]
    return jnp.concatenate(outputs, -1)


class _Lowering(NamedTuple):
    convolve: Callable[..., Array]
    gradients: Callable[..., Gradients]


def _plain(x: Array, kernels: Kernels, stride: int, padding: Padding) -> Array:
    outputs = [
        lax.conv_general_dilated(
            x,
            kernel,
            (stride, stride),
            window_pads(x.shape, len(kernel), stride, padding),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=x.shape[-1] // kernel.shape[2],
        )
        for kernel in kernels
    ]
    return jnp.concatenate(outputs, -1)


def _plain_gradients(x: Array, kernels: Kernels, dy: Array, **layout: Any) -> Gradients:
    return jax.vjp(partial(_plain, **layout), x, kernels)[1](dy)


def _in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """Transforms would magnify the rounding of bfloat16. They serve stride 1 alone."""

    def widened(x: Array, *rest: Any, **_: Any) -> Any:
        results = function(*jax.tree.map(at_least_float32, (x, *rest)))
        return jax.tree.map(lambda result: result.astype(x.dtype), results)

    return widened


_PLAIN = _Lowering(_plain, _plain_gradients)
_PATCHES = _Lowering(patches.convolve, patches.gradients)
_POINTWISE = _Lowering(pointwise.convolve, pointwise.gradients)
_DEPTHWISE = _Lowering(depthwise.convolve, depthwise.gradients)
_WINOGRAD = _Lowering(_in_float32(winograd.convolve), _in_float32(winograd.gradients))
_SPECTRAL = _Lowering(_in_float32(spectral.convolve), _in_float32(spectral.gradients))


def _for_cpu(x: Array, kernels: Kernels, stride: int) -> _Lowering:
    (size, _, depth, outputs), channels = kernels[0].shape, x.shape[-1]
    if len(kernels) > 1:
        return _SPECTRAL
    if depth == 1 and outputs == channels:
        return _DEPTHWISE
    is_large = x.size >= _FEWEST_PIXELS * channels and channels >= _FEWEST_CHANNELS
    if size == 3 and stride == 1 and is_large:
        return _WINOGRAD
    if depth == channels and (size == 1 or (size > 3 and channels < _FEWEST_CHANNELS)):
        return _POINTWISE if size == 1 else _PLAIN
    return _SPECTRAL if size > 3 and stride == 1 else _PATCHES


# The inner `jit`s let layers of equal shape share one trace.
@partial(jax.jit, static_argnums=(2, 3, 4))
def _forward(x: Array, kernels: Kernels, stride: int, padding: Padding, training: bool) -> Array:
    lowering = _for_cpu(x, kernels, stride)
    may_fuse = lowering is _DEPTHWISE and not training
    cpu, default = (
        partial(function, stride=stride, padding=padding)
        for function in (depthwise.convolve_fusibly if may_fuse else lowering.convolve, _plain)
    )
    return imagewise(
        partial(lax.platform_dependent, cpu=cpu, default=default), x, shared=(kernels,)
    )


@partial(jax.jit, static_argnums=(0, 1))
def _backward(stride: int, padding: Padding, inputs: tuple[Array, Kernels], dy: Array) -> Gradients:
    cpu, default = (
        partial(lowering.gradients, stride=stride, padding=padding)
        for lowering in (_for_cpu(*inputs, stride), _PLAIN)
    )

    def gradients(x: Array, dy: Array, kernels: Kernels) -> Gradients:
        dx, dkernels = lax.platform_dependent(x, kernels, dy, cpu=cpu, default=default)
        return dx, tuple(dkernel[None] for dkernel in dkernels)

    dx, by_device = imagewise(gradients, inputs[0], dy, shared=inputs[1:])
    return dx, tuple(parts.sum(0) for parts in by_device)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve(x: Array, kernels: Kernels, stride: int, padding: Padding) -> Array:
    return _forward(x, kernels, stride, padding, False)


_convolve.defvjp(
    lambda x, kernels, *rest: (_forward(x, kernels, *rest, True), (x, kernels)), _backward
)
