"""Depthwise convolution: XLA's own on accelerators, shifted multiply-adds on the CPU."""

from functools import partial

import jax
from jax import Array, lax

from mrfpn_jax.ops import depthwise_cpu
from mrfpn_jax.ops.padding import Padding, Pads, window_pads


def depthwise_conv(x: Array, kernel: Array, stride: int = 1, padding: Padding = "same") -> Array:
    """Convolves each channel of `x` [B, H, W, C] with its own filter in `kernel` [k, k, C]."""
    return _depthwise(x, kernel, stride, window_pads(x.shape, kernel.shape[0], stride, padding))


def _stock(x: Array, kernel: Array, stride: int, pads: Pads) -> Array:
    return lax.conv_general_dilated(
        x,
        kernel[:, :, None],
        (stride, stride),
        pads,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1],
    )


def _stock_gradients(
    x: Array, kernel: Array, dy: Array, stride: int, pads: Pads
) -> tuple[Array, Array]:
    return jax.vjp(partial(_stock, stride=stride, pads=pads), x, kernel)[1](dy)


# The inner `jit`s let layers of equal shape share one trace.
@partial(jax.jit, static_argnums=(2, 3))
def _forward(x: Array, kernel: Array, stride: int, pads: Pads) -> Array:
    return lax.platform_dependent(
        x,
        kernel,
        cpu=partial(depthwise_cpu.convolve, stride=stride, pads=pads),
        default=partial(_stock, stride=stride, pads=pads),
    )


@partial(jax.jit, static_argnums=(0, 1))
def _backward(
    stride: int, pads: Pads, inputs: tuple[Array, Array], dy: Array
) -> tuple[Array, Array]:
    return lax.platform_dependent(
        *inputs,
        dy,
        cpu=partial(depthwise_cpu.gradients, stride=stride, pads=pads),
        default=partial(_stock_gradients, stride=stride, pads=pads),
    )


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _depthwise(x: Array, kernel: Array, stride: int, pads: Pads) -> Array:
    return _forward(x, kernel, stride, pads)


_depthwise.defvjp(lambda x, kernel, *rest: (_forward(x, kernel, *rest), (x, kernel)), _backward)
