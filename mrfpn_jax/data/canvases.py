"""The few fixed shapes that `data.image_size` allows, and which of them a picture goes on."""

from typing import NamedTuple

import numpy as np

from mrfpn_jax.config.image_size import SIDE_STEP, ImageSize, short_and_long

# Cameras' aspect ratios. The widest canvas is that of the long side's limit.
_RATIOS = (1, 4 / 3, 3 / 2)
_FEWEST_BATCHES, _LEAST_SHARE = 2, 0.01


class Canvas(NamedTuple):
    shape: tuple[int, int]
    frame: tuple[int, int]  # what a picture is fitted into: at most the shape


def canvases(image_size: ImageSize) -> list[Canvas]:
    """The smallest first."""
    if not isinstance(image_size, str):
        return [Canvas(image_size, image_size)]
    short, long = short_and_long(image_size)
    found = {}
    for side in (*(min(round(short * ratio), long) for ratio in _RATIOS), long):
        height, width = (-(-n // SIDE_STEP) * SIDE_STEP for n in (short, side))
        frame = (short, min(width, long) if width > height else short)
        found[height, width] = Canvas((height, width), frame)
        found[width, height] = Canvas((width, height), frame[::-1])
    return list(found.values())


def scales(pictures: np.ndarray, choices: list[Canvas]) -> np.ndarray:
    """[N, choices] by how much each picture [N, 2] is resized on each canvas."""
    return (np.array([canvas.frame for canvas in choices]) / pictures[:, None]).min(2)


def choose(pictures: np.ndarray, choices: list[Canvas]) -> np.ndarray:
    """[N] the smallest canvas of those on which the picture is largest."""
    return scales(pictures, choices).argmax(1)


def for_training(pictures: np.ndarray, image_size: ImageSize, batch_size: int) -> list[Canvas]:
    """Without the rare ones, which would cost a compile and fill batches with repeats."""
    choices = canvases(image_size)
    enough = max(_FEWEST_BATCHES * batch_size, _LEAST_SHARE * len(pictures))
    while len(choices) > 1:
        counts = np.bincount(choose(pictures, choices), minlength=len(choices))
        if counts.min() >= enough:
            break
        del choices[counts.argmin()]
    return choices


def shapes_in_use(pictures: np.ndarray, image_size: ImageSize) -> list[tuple[int, int]]:
    """The canvases that pictures of these upright sizes [N, 2] are evaluated on."""
    choices = canvases(image_size)
    return [choices[n].shape for n in np.unique(choose(pictures, choices))]
