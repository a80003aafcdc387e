"""A large picture as overlapping tiles, and their detections as one set."""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np

from mrfpn_jax.data import masks
from mrfpn_jax.evaluation.results import Results
from mrfpn_jax.ops.boxes import iou

_OVERLAP = 0.25
_EDGE = 0.01  # of a tile's side: a box this near to a seam may go on beyond it
_SAME = 0.5


class Window(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left


def windows(size: tuple[int, int], tile: int | None) -> list[Window]:
    """The whole picture, which shows the objects that no tile holds, and then the tiles."""
    whole = Window(0, 0, size[1], size[0])
    if not tile or tile >= max(size):
        return [whole]

    def spans(length: int) -> list[tuple[int, int]]:
        spare = max(length - tile, 0)
        starts = np.linspace(0, spare, math.ceil(spare / (tile * (1 - _OVERLAP))) + 1).round()
        return [(int(start), min(int(start) + tile, length)) for start in starts]

    rows, columns = map(spans, size)
    return [whole, *(Window(x0, y0, x1, y1) for y0, y1 in rows for x0, x1 in columns)]


def merged(found: Results, views: list[Window]) -> Results:
    """`found.image` holds each detection's window. Within one, NMS has already decided.

    An object gets the best box that no seam cuts; if there is none, that around all its pieces.
    """
    frames = np.array(views, float)[found.image]
    margin = _EDGE * (frames[:, 2:] - frames[:, :2]).max(1, keepdims=True)
    is_cut = ((abs(found.boxes - frames) <= margin) & (frames != views[0])).any(1)
    boxes, scores, kept = found.boxes.copy(), found.scores.copy(), []
    outlines = None if found.masks is None else found.masks.copy()
    for members in _objects(found, frames):
        kept.append(best := min(members, key=lambda n: (is_cut[n], -found.scores[n])))
        scores[best] = found.scores[members].max()
        if is_cut[best]:
            pieces = found.boxes[members]
            boxes[best] = *pieces[:, :2].min(0), *pieces[:, 2:].max(0)
            if outlines is not None:
                outlines[best] = reduce(masks.union, found.masks[members])
    whole = Results(found.image, boxes, scores, found.labels, outlines).where(np.array(kept, int))
    return whole.where(np.argsort(-whole.scores, kind="stable"))


def _objects(found: Results, frames: np.ndarray) -> list[list[int]]:
    """Groups of detections that show one object, each from another window."""
    links, boxes = [], found.boxes
    for n, box in enumerate(boxes):
        is_near = (boxes[:n, :2] < box[2:]).all(1) & (boxes[:n, 2:] > box[:2]).all(1)
        (rivals,) = np.nonzero(is_near & (found.labels[:n] == found.labels[n]))
        # Only where both windows look can two boxes be expected to agree.
        likeness = iou(_within(box, frames[rivals]), _within(boxes[rivals], frames[n]))
        links += [(x, n, m) for x, m in zip(likeness, rivals.tolist(), strict=True) if x > _SAME]
    groups = [[n] for n in range(len(boxes))]
    for _, n, m in sorted(links, reverse=True):
        if not {*found.image[groups[n]]} & {*found.image[groups[m]]}:
            for member in (both := groups[n] + groups[m]):
                groups[member] = both
    return [group for n, group in enumerate(groups) if group[0] == n]


def _within(boxes: np.ndarray, frames: np.ndarray) -> np.ndarray:
    return np.clip(boxes, np.tile(frames[..., :2], 2), np.tile(frames[..., 2:], 2))
