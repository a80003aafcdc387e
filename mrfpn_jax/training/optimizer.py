"""The update rule and its learning-rate schedule."""

import optax
from ml_collections import ConfigDict

from mrfpn_jax.training.packing import DECAYED


def learning_rate_schedule(train: ConfigDict) -> optax.Schedule:
    """A linear warm-up from a tenth of the peak, then a cosine to zero."""
    peak, warmup = train.learning_rate, min(train.warmup_steps, train.steps - 1)
    return optax.warmup_cosine_decay_schedule(peak / 10, peak, warmup, train.steps)


def update_direction(train: ConfigDict) -> optax.GradientTransformation:
    """Packed gradients to the direction of the update. The step applies the learning rate."""
    clip = optax.clip_by_global_norm(train.clip_norm) if train.clip_norm else optax.identity()
    decay = optax.add_decayed_weights(
        train.weight_decay, mask=lambda packed: {group: group == DECAYED for group in packed}
    )
    if train.optimizer == "sgd":
        return optax.chain(clip, decay, optax.trace(train.momentum))
    return optax.chain(clip, optax.scale_by_adam(b1=train.momentum), decay)
