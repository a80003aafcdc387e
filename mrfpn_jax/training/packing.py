"""A model's hundreds of arrays as a few vectors.

The optimizer, the average and the finite check are then a few long loops. As one small loop for
each array they double the compile time, and each is a kernel launch on a GPU.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from mrfpn_jax.models.detectors.base import Detector
from mrfpn_jax.models.variables import variable_shapes
from mrfpn_jax.structures import Tensor, Tree

DECAYED, UNDECAYED, FROZEN, STATISTICS = "decayed", "undecayed", "frozen", "statistics"
Packed = dict[str, Tensor]


class Packing:
    """Converts either way, on NumPy or JAX arrays. A group that is left out stays out."""

    def __init__(self, detector: Detector) -> None:
        self.shapes = variable_shapes(detector)
        self._groups: dict[str, dict[Any, Any]] = defaultdict(dict)
        for path, leaf in flatten_dict(self.shapes).items():
            if path[0] != "params":
                group = STATISTICS
            elif detector.is_frozen(path[1:]):
                group = FROZEN
            else:
                group = DECAYED if detector.is_decayed(path[1:]) else UNDECAYED
            self._groups[group][path] = leaf

    def pack(self, variables: Tree) -> Packed:
        leaves, packed = flatten_dict(variables), {}
        for group, members in self._groups.items():
            if parts := [leaves[path].ravel() for path in members if path in leaves]:
                packed[group] = parts[0].__array_namespace__().concat(parts)
        return packed

    def unpack(self, packed: Packed) -> Tree:
        leaves = {}
        for group, vector in packed.items():
            members = self._groups[group]
            ends = np.cumsum([leaf.size for leaf in members.values()])
            parts = vector.__array_namespace__().split(vector, ends[:-1])
            for (path, leaf), part in zip(members.items(), parts, strict=True):
                leaves[path] = part.reshape(leaf.shape)
        return unflatten_dict(leaves)
