"""The layers that have outputs for each class, and where each class's lie."""

from typing import NamedTuple

import numpy as np

from mrfpn_jax.config.parts import TWO_STAGE_HEADS


class Columns(NamedTuple):
    axis: int
    by_class: np.ndarray  # [groups, K, values]
    shared: np.ndarray  # the background's, which come first

    def of(self, labels: np.ndarray) -> np.ndarray:
        """In the order of a layer that has these classes alone."""
        return np.concatenate([self.shared, self.by_class[:, labels].ravel()])


def class_columns(name: str, shape: tuple[int, ...], classes: int, head: str) -> Columns | None:
    """None for an array that does not depend on the classes."""
    layer, axis, values, shared = name.removeprefix("params/").rpartition("/")[0], -1, 1, 0
    if head not in TWO_STAGE_HEADS:
        if layer != "class_head/output":
            return None
    elif layer == "box_head/classes":
        shared = 1
    elif layer == "box_head/offsets":
        values = 4
    elif name in ("params/mask_head/kernel", "params/mask_head/bias"):
        axis = 0
    else:
        return None
    columns = np.arange(shape[axis])
    return Columns(axis, columns[shared:].reshape(-1, classes, values), columns[:shared])
