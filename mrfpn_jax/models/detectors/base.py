"""What the trainer and the evaluator know of a detector."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from mrfpn_jax.ops.fusion import isolated_on_cpu
from mrfpn_jax.structures import Batch, Detections

Colour = tuple[float, float, float]
AMOUNTS, TOTALS = "amounts", "totals"


class Detector(nn.Module, kw_only=True):
    """Call `loss` and `detect` through `apply`. `init` takes normalised images."""

    pixel_mean: Colour = (0.485, 0.456, 0.406)
    pixel_std: Colour = (0.229, 0.224, 0.225)
    dtype: DTypeLike = jnp.float32

    scored_on: ClassVar[str] = "boxes"  # or "proposals", or "masks", which its batches then hold

    def loss(self, batch: Batch) -> dict[str, Array]:
        """Named scalars that add up to the loss. Updates "batch_stats"; may draw "dropout".

        Each is a sum over the images, divided by a `divisor`.
        """
        raise NotImplementedError

    def detect(self, images: Array, sizes: Array) -> Detections:
        """Detections for uint8 canvases [B, H, W, 3] whose pictures have `sizes` [B, 2]."""
        raise NotImplementedError

    @staticmethod
    def is_decayed(path: tuple[str, ...]) -> bool:
        """Whether weight decay applies to the parameter at `path`."""
        return path[-1].startswith("kernel")

    @nn.nowrap
    def is_frozen(self, path: tuple[str, ...]) -> bool:
        """Whether training leaves the parameter at `path` as it is."""
        return False

    def divisor(self, name: str, amount: Array, least: float = 0.0, plus: float = 0.0) -> Array:
        """What to divide a loss by: max(`amount`, `least`) + `plus`, over the whole batch.

        Under gradient accumulation the batch comes in parts. A first pass then collects each
        part's amount, and the second is given their totals.
        """
        if self.is_mutable_collection(AMOUNTS):
            self.put_variable(AMOUNTS, name, amount)
        whole = self.get_variable(TOTALS, name, amount)
        return lax.stop_gradient(jnp.maximum(whole, least) + plus)

    @nn.nowrap
    def normalized(self, images: Array, sizes: Array) -> Array:
        """Standardised pixels, with exact zeros outside each picture."""
        batch, height, width, _ = images.shape
        mean, std = (np.tile(255 * np.array(x), width) for x in (self.pixel_mean, self.pixel_std))

        # By whole rows, since a loop over three channels is not vectorised.
        def standardise(values: Array, sizes: Array) -> Array:
            rows = jnp.arange(height)[:, None] < sizes[:, 0, None, None]
            columns = jnp.arange(3 * width) < 3 * sizes[:, 1, None, None]
            pixels = (values - jnp.asarray(mean)) * jnp.asarray(1 / std)
            return jnp.where(rows & columns, pixels, 0).astype(self.dtype)

        values = images.reshape(batch, height, -1)
        return isolated_on_cpu(standardise, values, sizes).reshape(images.shape)
