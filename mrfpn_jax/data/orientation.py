"""EXIF's eight orientations, applied to pixels, sizes and boxes."""

import numpy as np

UPRIGHT = 1
# An orientation first swaps rows and columns, or not; then it mirrors.
_FIRST_SIDEWAYS = 5
_MIRRORS_X, _MIRRORS_Y = (2, 3, 6, 7), (3, 4, 7, 8)
INVERSE = np.array([1, 1, 2, 3, 4, 5, 8, 7, 6])


def is_sideways(turns: np.ndarray | int) -> np.ndarray:
    return np.asarray(turns) >= _FIRST_SIDEWAYS


def turn_sizes(sizes: np.ndarray, turns: np.ndarray | int) -> np.ndarray:
    return np.where(is_sideways(turns)[..., None], sizes[..., ::-1], sizes)


def turn_pixels(pixels: np.ndarray, turn: int) -> np.ndarray:
    if is_sideways(turn):
        pixels = pixels.swapaxes(0, 1)
    steps = [-1 if turn in mirrors else 1 for mirrors in (_MIRRORS_Y, _MIRRORS_X)]
    return np.ascontiguousarray(pixels[:: steps[0], :: steps[1]])


def turn_boxes(boxes: np.ndarray, sizes: np.ndarray, turns: np.ndarray | int) -> np.ndarray:
    """`boxes` [M, 4] of pictures that have `sizes` before the turn: one for all, or one each."""
    if np.all(turns == UPRIGHT):
        return boxes
    boxes = np.where(is_sideways(turns)[..., None], boxes[:, [1, 0, 3, 2]], boxes)
    mirrored = np.tile(turn_sizes(sizes, turns)[..., ::-1], 2) - boxes[:, [2, 3, 0, 1]]
    mirrors = np.stack([np.isin(turns, _MIRRORS_X), np.isin(turns, _MIRRORS_Y)] * 2, -1)
    return np.where(mirrors, mirrored, boxes)
