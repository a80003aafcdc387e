"""The training state, and the one compiled step that advances it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from mrfpn_jax.devices import Devices
from mrfpn_jax.models.detectors.base import Detector
from mrfpn_jax.structures import Batch, Tree
from mrfpn_jax.training.optimizer import clip_gradients, learning_rate_schedule, update_direction


class State(NamedTuple):
    """`model` and `ema` each hold "params" and "batch_stats". `ema` is None where it is off."""

    model: Tree
    ema: Tree | None
    optimizer: Tree


class Metrics(NamedTuple):
    losses: dict[str, Array]
    gradient_norm: Array
    learning_rate: Array
    applied: Array  # False if something was not finite, so that the state stayed as it was


def initial_state(variables: Tree, detector: Detector, config: ConfigDict) -> State:
    ema = jax.tree.map(jnp.copy, variables) if config.train.ema_decay else None
    return State(variables, ema, update_direction(config.train, detector).init(variables["params"]))


def jit_train_step(detector: Detector, config: ConfigDict, devices: Devices) -> Any:
    """(state, batch, seed, step) to (state, metrics). The state is donated."""
    train = config.train
    direction, schedule = update_direction(train, detector), learning_rate_schedule(train)

    def train_step(state: State, batch: Batch, seed: Array, step: Array) -> tuple[State, Metrics]:
        key = jax.random.fold_in(jax.random.key(seed), step)

        def total_loss(params: Tree) -> tuple[Array, Tree]:
            variables = {**state.model, "params": params}
            losses, updated = detector.apply(
                variables, batch, method="loss", mutable=["batch_stats"], rngs={"dropout": key}
            )
            return sum(losses.values()), (losses, updated)

        params = state.model["params"]
        (loss, (losses, updated)), gradients = jax.value_and_grad(total_loss, has_aux=True)(params)
        gradients, gradient_norm = clip_gradients(gradients, train.clip_norm)
        updates, optimizer = direction.update(gradients, state.optimizer, params)
        rate = jnp.asarray(schedule(step), jnp.float32)
        model = {**updated, "params": jax.tree.map(lambda p, u: p - rate * u, params, updates)}

        ema = state.ema
        if ema is not None:
            # The average starts short, so that it soon forgets the initial weights.
            share = 1 - jnp.minimum(train.ema_decay, (1 + step) / (10 + step))
            ema = jax.tree.map(lambda old, new: old + share * (new - old), ema, model)

        checked = (loss, gradient_norm, *jax.tree.leaves(updated))
        finite = jnp.isfinite(jnp.concatenate([jnp.ravel(x) for x in checked])).all()
        state = jax.tree.map(
            lambda new, old: jnp.where(finite, new, old), State(model, ema, optimizer), state
        )
        return state, Metrics(losses, gradient_norm, rate, finite)

    whole = devices.replicated
    return jax.jit(
        train_step,
        in_shardings=(whole, devices.sharded, whole, whole),
        out_shardings=whole,
        donate_argnums=0,
        compiler_options=devices.compiler_options,
    )
