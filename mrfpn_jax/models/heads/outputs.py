"""What the last layers of all heads share."""

import flax.linen as nn
from jax import Array

from mrfpn_jax.models.layers import scaled_init
from mrfpn_jax.ops.normalization import at_least_float32

# EfficientDet's starts the outputs as noise; RetinaNet's starts them at the prior.
OUTPUT_INITS = {
    "fan_in": scaled_init(1.0, "fan_in", "normal"),
    "small": nn.initializers.normal(0.01),
}


def widened(x: Array, train: bool) -> Array:
    """In bfloat16, scores would tie and boxes would snap to a grid. A loss does not mind."""
    return x if train else at_least_float32(x)
