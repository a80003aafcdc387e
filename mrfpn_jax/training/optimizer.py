"""The update rule and its learning-rate schedule."""

import optax
from ml_collections import ConfigDict

from mrfpn_jax.training.packing import DECAYED

_DROPS = (60 / 90, 80 / 90)


def learning_rate_schedule(train: ConfigDict) -> optax.Schedule:
    """A linear warm-up to the peak, then a cosine to zero or two steps down."""
    peak, warmup = train.learning_rate, min(train.warmup_steps, train.steps - 1)
    first = peak * train.warmup_from
    if train.schedule == "cosine":
        return optax.warmup_cosine_decay_schedule(first, peak, warmup, train.steps)
    rise = optax.linear_schedule(first, peak, warmup) if warmup else lambda _: peak
    drops = [round(share * train.steps) for share in _DROPS]
    return lambda step: rise(step) * 0.1 ** sum(1.0 * (step >= drop) for drop in drops)


def update_direction(train: ConfigDict) -> optax.GradientTransformation:
    """Packed gradients to the direction of the update. The step applies the learning rate."""
    clip = optax.clip_by_global_norm(train.clip_norm) if train.clip_norm else optax.identity()
    decay = optax.add_decayed_weights(
        train.weight_decay, mask=lambda packed: {group: group == DECAYED for group in packed}
    )
    if train.optimizer == "sgd":
        return optax.chain(clip, decay, optax.trace(train.momentum))
    return optax.chain(clip, optax.scale_by_adam(b1=train.momentum), decay)
