"""Which images each step takes, on which canvas, and with which random choices."""

from functools import lru_cache
from typing import NamedTuple

import grain
import numpy as np

from mrfpn_jax.config.image_size import ImageSize
from mrfpn_jax.data.canvases import Canvas, choose, for_training


class Draw(NamedTuple):
    """One place in the plan: an image, the seed of its augmentation, and its canvas."""

    image: int
    seed: tuple[int, int]
    canvas: Canvas


class Plan:
    """A pure function of its arguments, so resuming needs no state and all hosts agree.

    The images of each canvas are an endless run of shuffled epochs. The canvases take turns in
    proportion to their images, so all images are seen equally often.
    """

    def __init__(
        self, pictures: np.ndarray, image_size: ImageSize, batch_size: int, seed: int, steps: int
    ) -> None:
        """`pictures` [N, 2] are upright sizes. More `steps` only add to the end."""
        self._choices = for_training(pictures, image_size, batch_size)
        self._batch_size, self._seed = batch_size, seed
        chosen = choose(pictures, self._choices)
        self._members = [np.flatnonzero(chosen == n) for n in range(len(self._choices))]
        # Batch j of a canvas is due half-way through its share of the epoch.
        counts = [steps * len(m) // len(pictures) + len(self._choices) for m in self._members]
        turns = np.concatenate([np.arange(count) for count in counts])
        canvas = np.repeat(np.arange(len(counts)), counts)
        due = (turns + 0.5) / np.bincount(chosen)[canvas]
        order = np.argsort(due, kind="stable")[:steps]
        self._canvas, self._turn = canvas[order], turns[order]

    def draws(self, start: int = 0) -> grain.MapDataset[Draw]:
        """Those of the steps from `start` on: a batch for each, in order."""
        places = grain.MapDataset.range(len(self._canvas) * self._batch_size)
        return places[start * self._batch_size :].map(self._draw)

    def shapes(self, start: int = 0) -> list[tuple[int, int]]:
        """The canvases that the steps from `start` on need."""
        return [self._choices[n].shape for n in np.unique(self._canvas[start:])]

    def _draw(self, place: int) -> Draw:
        step, row = divmod(place, self._batch_size)
        canvas = self._canvas[step]
        members = self._members[canvas]
        epoch, position = divmod(int(self._turn[step]) * self._batch_size + row, len(members))
        member = _shuffled(len(members), self._seed, int(canvas), epoch)[position]
        return Draw(int(members[member]), (self._seed, place), self._choices[canvas])


@lru_cache(64)
def _shuffled(count: int, *seeds: int) -> np.ndarray:
    """This generator's output is frozen for good. grain's shuffle is slow on few images."""
    return np.random.RandomState(seeds).permutation(count)
