"""The training state: packed on the device, and by name everywhere else."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

from mrfpn_jax.structures import Tree
from mrfpn_jax.training.optimizer import update_direction
from mrfpn_jax.training.packing import DECAYED, UNDECAYED, Packed, Packing


class State(NamedTuple):
    """`ema` averages the weights and the statistics, and is None where it is off."""

    model: Tree
    ema: Tree | None
    optimizer: Tree


def trainable(model: Packed) -> Packed:
    return {group: vector for group, vector in model.items() if group in (DECAYED, UNDECAYED)}


def initial_state(model: Packed, train: ConfigDict) -> State:
    average = jax.tree.map(lambda vector: vector.copy(), model) if train.ema_decay else None
    return State(model, average, update_direction(train).init(trainable(model)))


def state_shapes(packing: Packing, train: ConfigDict) -> State:
    return jax.eval_shape(lambda model: initial_state(packing.pack(model), train), packing.shapes)


def named_parts(state: State, packing: Packing) -> dict[str, Tree]:
    """The parts that it has, with each set of vectors as a tree of "params" and "batch_stats"."""
    parts = _convert(state, packing.unpack, marker=DECAYED)._asdict()
    return {part: tree for part, tree in parts.items() if tree is not None}


def packed(parts: dict[str, Tree], packing: Packing) -> State:
    """The inverse of `named_parts`."""
    return _convert(State(*map(parts.get, State._fields)), packing.pack, marker="params")


def _convert(state: State, convert: Callable[[Any], Any], marker: str) -> State:
    def is_set(node: Any) -> bool:
        return isinstance(node, dict) and marker in node

    return jax.tree.map(lambda node: convert(node) if is_set(node) else node, state, is_leaf=is_set)
