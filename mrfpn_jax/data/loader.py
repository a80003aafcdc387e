"""Splits to batches, through grain."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import grain
import numpy as np

from mrfpn_jax.data import masks
from mrfpn_jax.data.augment import (
    Augmentation,
    Placement,
    fit,
    place_boxes,
    place_image,
    place_mask,
)
from mrfpn_jax.data.images import Unreadable, load_image, upright_size
from mrfpn_jax.data.orientation import turn_boxes, turn_pixels
from mrfpn_jax.data.records import Objects, Split
from mrfpn_jax.data.reduced import ReducedPhotos
from mrfpn_jax.data.unreadable import UnreadableImages
from mrfpn_jax.structures import Batch

_BATCHES_AHEAD = 2


class Draw(NamedTuple):
    """One place in the plan: an image, and the seed of its augmentation."""

    image: int
    seed: tuple[int, int]


def plan(images: int, seed: int) -> grain.MapDataset[Draw]:
    """An endless run of shuffled epochs. Step s takes the places from s * batch size on.

    It depends on the seed and the place alone, so resuming needs no state.
    """
    order = grain.MapDataset.range(images).shuffle(seed).repeat()
    return order.map_with_index(lambda place, image: Draw(image, (seed, place)))


class Augmented(NamedTuple):
    """One draw on its canvas. A size of 0 marks an image that could not be read."""

    image: np.ndarray
    size: np.ndarray
    objects: Objects  # the single objects that show, with their boxes in canvas pixels
    placement: Placement


def _blank(canvas: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros((*canvas, 3), np.uint8), np.zeros(2, np.int32)


class TrainingImages:
    def __init__(self, split: Split, canvas: tuple[int, int], augmentation: Augmentation) -> None:
        self._split, self._canvas, self._augmentation = split, canvas, augmentation
        self.photos = ReducedPhotos(split, canvas, zoom=augmentation.scale_range[1])
        self._unreadable = UnreadableImages(split)

    def augmented(self, draw: Draw) -> Augmented:
        split, canvas, position = self._split, self._canvas, draw.image
        picture, objects = upright_size(split, position), split.objects.of_image(position)
        placement = self._augmentation.draw(picture, canvas, np.random.default_rng(draw.seed))
        try:
            image = self.photos.load(position, shrink=max(picture) / max(placement.size))
        except Unreadable as cause:
            self._unreadable.add(position, cause)
            return Augmented(*_blank(canvas), objects.where(slice(0)), placement)
        upright = turn_boxes(objects.boxes, split.sizes[position], split.turns[position])
        boxes, visible = place_boxes(upright, picture, placement, canvas)
        objects = objects._replace(boxes=boxes).where(visible & ~objects.crowd)
        return Augmented(*place_image(image, placement, canvas), objects, placement)

    def mask(self, draw: Draw, augmented: Augmented, row: int) -> np.ndarray:
        """[H, W] bool: the mask of one of the draw's objects, on its canvas."""
        split = self._split
        segmentation = split.read_mask(augmented.objects.masks[row])
        pixels = masks.to_pixels(masks.to_rle(segmentation, split.sizes[draw.image]))
        return place_mask(
            turn_pixels(pixels, split.turns[draw.image]), augmented.placement, self._canvas
        )

    def examples(self, draws: grain.MapDataset[Draw], max_objects: int) -> grain.MapDataset[Batch]:
        """Each is a `Batch` without the leading axis."""

        def example(draw: Draw) -> Batch:
            image, size, objects, _ = self.augmented(draw)
            valid = np.arange(max_objects) < len(objects.boxes)
            boxes, labels = np.zeros((max_objects, 4), np.float32), np.zeros(max_objects, np.int32)
            boxes[valid], labels[valid] = objects.boxes, objects.labels
            return Batch(image, size, boxes, labels, valid)

        return draws.map(example)


def evaluation_examples(
    split: Split, canvas: tuple[int, int], batch_size: int
) -> grain.MapDataset[tuple[np.ndarray, np.ndarray]]:
    """Every image's canvas and size, in order; then blanks, to fill the last batch.

    An image that cannot be read is a blank too, with a size of 0.
    """
    unreadable = UnreadableImages(split)

    def example(position: int) -> tuple[np.ndarray, np.ndarray]:
        if position < len(split):
            picture = upright_size(split, position)
            placement = fit(picture, canvas)
            try:
                image = load_image(split, position, shrink=max(picture) / max(placement.size))
                return place_image(image, placement, canvas)
            except Unreadable as cause:
                unreadable.add(position, cause)
        return _blank(canvas)

    return grain.MapDataset.range(-(-len(split) // batch_size) * batch_size).map(example)


@contextmanager
def batches(
    examples: grain.MapDataset[Any],
    batch_size: int,
    to_device: Callable[[Any], Any],
    threads: int | None = None,
) -> Iterator[Iterator[Any]]:
    """Loads in threads, and moves batches to the device before they are asked for."""
    threads = threads or min(os.cpu_count() or 1, 32)
    options = grain.ReadOptions(threads, prefetch_buffer_size=max(batch_size, 2 * threads))
    on_device = examples.to_iter_dataset(options).batch(batch_size).map(to_device)
    ahead = grain.experimental.ThreadPrefetchIterDataset(
        on_device, prefetch_buffer_size=_BATCHES_AHEAD
    )
    with closing(iter(ahead)) as iterator:
        yield iterator
