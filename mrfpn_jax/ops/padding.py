"""The two padding conventions that pretrained weights come in."""

from typing import Literal

Padding = Literal["same", "symmetric"]
Pads = tuple[tuple[int, int], tuple[int, int]]


def window_pads(shape: tuple[int, ...], window: int, stride: int, padding: Padding) -> Pads:
    """(before, after) pixels for the rows and columns of an NHWC shape.

    Both conventions give ceil(size / stride) outputs. "same" is TensorFlow's, which puts
    the odd pixel last; "symmetric" is PyTorch's, which centres the first window on pixel 0.
    """

    def along(size: int) -> tuple[int, int]:
        total = max((-(-size // stride) - 1) * stride + window - size, 0)
        before = total // 2 if padding == "same" else window // 2
        return before, max(total - before, 0)

    return along(shape[1]), along(shape[2])
