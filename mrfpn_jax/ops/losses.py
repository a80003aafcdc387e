"""Element-wise losses. Callers sum and normalise them."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array


def binary_cross_entropy(logits: Array, targets: Array) -> Array:
    return jax.nn.softplus(logits) - logits * targets


def _softplus(x: Array) -> Array:
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def focal_loss(logits: Array, is_target: Array, alpha: float, gamma: float) -> Array:
    """Sigmoid focal loss (Lin et al., 2017), for boolean targets."""
    error_logit = jnp.where(is_target, -logits, logits)
    cross_entropy = _softplus(error_logit)
    focus = jnp.exp(gamma * (error_logit - cross_entropy))  # (1 - p_t) ** gamma
    return jnp.where(is_target, alpha, 1 - alpha) * focus * cross_entropy


@focal_loss.defjvp
def _focal_loss_jvp(
    alpha: float, gamma: float, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # In closed form, the gradient needs no array besides the logits.
    logits, is_target = primals
    error_logit = jnp.where(is_target, -logits, logits)
    cross_entropy = _softplus(error_logit)
    log_error = error_logit - cross_entropy
    error = jnp.exp(log_error)
    slope = jnp.exp(gamma * log_error) * (error + gamma * (1 - error) * cross_entropy)
    slope *= jnp.where(is_target, -alpha, 1 - alpha)
    return focal_loss(logits, is_target, alpha, gamma), slope * tangents[0]


def huber_loss(errors: Array, delta: float) -> Array:
    size = jnp.abs(errors)
    return jnp.where(size < delta, 0.5 * errors * errors, delta * (size - 0.5 * delta))
