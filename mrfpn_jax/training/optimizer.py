"""The update rule and its learning-rate schedule."""

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import path_aware_map
from ml_collections import ConfigDict

from mrfpn_jax.models.detectors.base import Detector
from mrfpn_jax.structures import Tree


def learning_rate_schedule(train: ConfigDict) -> optax.Schedule:
    """A linear warm-up from a tenth of the peak, then a cosine to zero."""
    peak, warmup = train.learning_rate, min(train.warmup_steps, train.steps - 1)
    return optax.warmup_cosine_decay_schedule(peak / 10, peak, warmup, train.steps)


def update_direction(train: ConfigDict, detector: Detector) -> optax.GradientTransformation:
    """Gradients to the direction of the update. The step applies the learning rate."""
    decay = optax.add_decayed_weights(
        train.weight_decay,
        mask=lambda params: path_aware_map(lambda path, _: detector.is_decayed(path), params),
    )
    if train.optimizer == "sgd":
        return optax.chain(decay, optax.trace(train.momentum))
    return optax.chain(optax.scale_by_adam(b1=train.momentum), decay)


def clip_gradients(gradients: Tree, limit: float) -> tuple[Tree, jax.Array]:
    """Clips each tensor's norm and then the global one, as EfficientDet does; 0 clips nothing.

    Also returns the global norm before clipping.
    """
    leaves, structure = jax.tree.flatten(gradients)
    norms = jnp.sqrt(jnp.stack([jnp.square(leaf).sum() for leaf in leaves]))
    if limit:
        factors = limit / jnp.maximum(norms, limit)
        factors *= limit / jnp.maximum(jnp.linalg.norm(norms * factors), limit)
        leaves = [leaf * factor for leaf, factor in zip(leaves, factors, strict=True)]
    return structure.unflatten(leaves), jnp.linalg.norm(norms)
