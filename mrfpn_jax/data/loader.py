"""Splits to batches, through grain."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import grain
import numpy as np

from mrfpn_jax.data.augment import Augmentation, fit, place_boxes, place_image
from mrfpn_jax.data.images import load_image
from mrfpn_jax.data.records import Split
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


def training_examples(
    split: Split, canvas: tuple[int, int], augmentation: Augmentation, max_objects: int, seed: int
) -> grain.MapDataset[Batch]:
    """The plan's examples. Each is a `Batch` without the leading axis."""

    def example(draw: Draw) -> Batch:
        image, objects = load_image(split, draw.image), split.objects.of_image(draw.image)
        placement = augmentation.draw(image.shape, canvas, np.random.default_rng(draw.seed))
        placed, visible = place_boxes(objects.boxes, image.shape, placement, canvas)
        kept = visible & objects.trainable
        valid = np.arange(max_objects) < kept.sum()
        boxes, labels = np.zeros((max_objects, 4), np.float32), np.zeros(max_objects, np.int32)
        boxes[valid], labels[valid] = placed[kept], objects.labels[kept]
        return Batch(*place_image(image, placement, canvas), boxes, labels, valid)

    return plan(len(split), seed).map(example)


def evaluation_examples(
    split: Split, canvas: tuple[int, int], batch_size: int
) -> grain.MapDataset[tuple[np.ndarray, np.ndarray]]:
    """Every image's canvas and size, in order; then blanks, to fill the last batch."""

    def example(position: int) -> tuple[np.ndarray, np.ndarray]:
        image = (
            load_image(split, position) if position < len(split) else np.zeros((1, 1, 3), np.uint8)
        )
        return place_image(image, fit(image.shape, canvas), canvas)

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
