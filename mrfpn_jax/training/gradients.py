"""A batch's gradient, taken whole or accumulated over parts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from mrfpn_jax.models.detectors.base import AMOUNTS, TOTALS, Detector
from mrfpn_jax.structures import Batch, Tree
from mrfpn_jax.training.packing import Packed, Packing
from mrfpn_jax.training.state import trainable


class Outcome(NamedTuple):
    gradients: Packed
    losses: dict[str, Array]
    statistics: Packed


def batch_gradients(
    detector: Detector, packing: Packing, model: Packed, batch: Batch, key: Array, parts: int
) -> Outcome:
    """In `parts`, the losses keep the whole batch's divisors; only BN sees one part at a time."""

    def apply(variables: Tree, batch: Batch, key: Array, *collected: str) -> Tree:
        mutable = ["batch_stats", *collected]
        return detector.apply(
            variables, batch, method="loss", mutable=mutable, rngs={"dropout": key}
        )

    def differentiate(variables: Tree, batch: Batch, key: Array) -> Outcome:
        def total(params: Tree) -> Tree:
            losses, updated = apply(variables | params, batch, key)
            return sum(losses.values()), (losses, updated)

        gradients, (losses, updated) = jax.grad(total, has_aux=True)(
            {"params": variables["params"]}
        )
        return Outcome(trainable(packing.pack(gradients)), losses, packing.pack(updated))

    variables = packing.unpack(model)
    if parts == 1:
        return differentiate(variables, batch, key)

    # Every `parts`-th image, so that each device already holds its share of each part.
    pieces = jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), batch)
    pieces = pieces, jax.random.split(key, parts)
    # XLA keeps of this pass only what the amounts need. For most, that is the labels alone.
    amounts = lax.map(lambda piece: apply(variables, *piece, AMOUNTS)[1].get(AMOUNTS, {}), pieces)
    variables[TOTALS] = jax.tree.map(lambda amount: amount.sum(0), amounts)

    def add(so_far: tuple[Packed, Packed], piece: tuple[Batch, Array]) -> Tree:
        outcome = differentiate(variables | packing.unpack(so_far[1]), *piece)
        return (optax.tree.add(so_far[0], outcome.gradients), outcome.statistics), outcome.losses

    statistics = packing.pack({"batch_stats": variables["batch_stats"]})
    start = optax.tree.zeros_like(trainable(model)), statistics
    (gradients, statistics), losses = lax.scan(add, start, pieces)
    return Outcome(gradients, jax.tree.map(jnp.sum, losses), statistics)
