"""Anchor boxes. They depend on shapes alone, so NumPy makes them while tracing."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Anchors:
    """At each cell, `octaves` sizes from `scale` strides upward, in each of `shapes`."""

    scale: float = 4.0
    octaves: int = 3
    shapes: tuple[tuple[float, float], ...] = ((1, 1), (2**0.5, 2**-0.5), (2**-0.5, 2**0.5))

    @property
    def per_cell(self) -> int:
        return self.octaves * len(self.shapes)

    def boxes(self, image_size: tuple[int, ...], grids: Iterable[tuple[int, ...]]) -> np.ndarray:
        """[A, 4], ordered by level, row, column, size and shape."""
        growth = 2 ** (np.arange(self.octaves) / self.octaves)
        sides = self.scale * (growth[:, None, None] * np.array(self.shapes)).reshape(-1, 2)
        levels = []
        for rows, columns in grids:
            stride = np.array([image_size[1] / columns, image_size[0] / rows])
            cells = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), -1)
            centres, half = (cells[:, :, None] + 0.5) * stride, sides * stride / 2
            levels.append(np.concatenate([centres - half, centres + half], -1).reshape(-1, 4))
        return np.concatenate(levels).astype(np.float32)
