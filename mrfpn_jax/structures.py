"""The arrays that pass between data, models and evaluation. All shapes are fixed."""

from typing import Any, NamedTuple

# NumPy arrays on the host, JAX arrays on the device.
Tensor = Any
# Nested mappings of arrays, as linen and optax keep them.
Tree = Any


class Batch(NamedTuple):
    images: Tensor  # [B, H, W, 3] uint8 RGB; the picture sits at the top left
    sizes: Tensor  # [B, 2] height and width of the picture on its canvas
    boxes: Tensor  # [B, G, 4] in canvas pixels
    labels: Tensor  # [B, G] from 0
    valid: Tensor  # [B, G] False for padding
    masks: Tensor = None  # [B, G, ...] see `mask_patches`; blank for an object without one

    @property
    def present(self) -> Tensor:
        """[B] False for an image that could not be read, which must add nothing to a loss."""
        return self.sizes[:, 0] > 0


class Detections(NamedTuple):
    boxes: Tensor  # [B, D, 4] in canvas pixels
    scores: Tensor  # [B, D] falling
    labels: Tensor  # [B, D]
    valid: Tensor  # [B, D] False for padding
    masks: Tensor = None  # [B, D, M, M] probabilities, each stretched over its box
