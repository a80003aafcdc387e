"""Anchor boxes. They depend on shapes alone, so NumPy makes them while tracing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

# Where anchors sit, with s = 2**level:
# "centred" at (i + 0.5) s, as in FCOS and ATSS; "corner" at i s, as in RetinaNet;
# "stretched" is EfficientDet's, centred with s = image / grid, which sizes them too;
# "torchvision" is at i (image // grid), with sides and corners in whole pixels.
Layout = Literal["centred", "corner", "stretched", "torchvision"]


@dataclass(frozen=True)
class Anchors:
    """At each cell, sizes from `scale` strides upward, in each of `shapes`.

    There are `octaves` sizes to each doubling. A lone level needs more `doublings` than one.
    """

    scale: float = 4.0
    octaves: int = 3
    shapes: tuple[tuple[float, float], ...] = ((1, 1), (2**0.5, 2**-0.5), (2**-0.5, 2**0.5))
    layout: Layout = "stretched"
    doublings: int = 1

    @property
    def per_cell(self) -> int:
        return self.doublings * self.octaves * len(self.shapes)

    def by_level(
        self, image_size: tuple[int, ...], grids: Mapping[int, tuple[int, ...]]
    ) -> dict[int, np.ndarray]:
        """[A, 4] for each level, ordered by row, column, size and shape."""
        return {level: self._boxes(image_size, level, grid) for level, grid in grids.items()}

    def _boxes(self, image_size: tuple[int, ...], level: int, grid: tuple[int, ...]) -> np.ndarray:
        spacing = np.divide(image_size, grid)[::-1]
        stride = spacing if self.layout == "stretched" else np.full(2, 2.0**level)
        powers = np.arange(self.doublings * self.octaves) / self.octaves
        sides = self.scale * 2 ** powers[:, None, None] * stride
        cells = np.stack(np.meshgrid(np.arange(grid[1]), np.arange(grid[0])), -1)[:, :, None]
        if self.layout == "torchvision":
            centres, half = cells * np.floor(spacing), np.round(np.floor(sides) * self.shapes / 2)
        else:
            centres = (cells + (0 if self.layout == "corner" else 0.5)) * stride
            half = sides * self.shapes / 2
        half = half.reshape(-1, 2)
        return np.concatenate([centres - half, centres + half], -1).reshape(-1, 4).astype("f")
