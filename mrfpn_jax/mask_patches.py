"""How masks travel to the device: each as a small bitmap around its box, eight pixels a byte.

A patch has the canvas's own pixels where its object fits, and is squeezed where it does not.
"""

from mrfpn_jax.structures import Tensor

SIDE = 112  # four times a mask head's output


def frames(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Where each patch starts on the canvas, and the size of its pixels: both (x, y)."""
    xp = boxes.__array_namespace__()
    start = xp.floor(boxes[..., :2]) - 1
    return start, xp.maximum((xp.ceil(boxes[..., 2:]) + 1 - start) / SIDE, 1)
