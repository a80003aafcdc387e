"""A generated data set: circles, rectangles and triangles on a noisy ground."""

import math
from functools import partial

import cv2
import numpy as np

from mrfpn_jax.data.records import Objects, Segmentation, Source, Split

CLASSES = ("circle", "rectangle", "triangle")
_SIDE = 128
_SPLITS = {"train": (0, 2048), "val": (1_000_000, 128)}  # first image id, count


def source() -> Source:
    return Source("shapes", "generated", {name: partial(_split, name) for name in _SPLITS})


def _split(name: str) -> Split:
    first, count = _SPLITS[name]
    ids = list(range(first, first + count))
    objects = [(n, *shape) for n, image_id in enumerate(ids) for shape in _layout(image_id)]
    rows = [(position, *box, label, math.nan, False, False) for position, label, box in objects]
    return Split(
        name=name,
        classes=CLASSES,
        class_ids=(1, 2, 3),
        image_ids=ids,
        files=[f"shapes/{image_id}.bmp" for image_id in ids],
        sizes=np.full((count, 2), _SIDE, np.int32),
        objects=Objects.from_rows(rows, np.arange(len(rows))),
        read_mask=lambda key: _outline(*objects[key][1:]),
        read_record=lambda position: _draw(ids[position]),
    )


def _layout(image_id: int) -> list[tuple[int, tuple[int, int, int, int]]]:
    """One to four labels with their boxes, which do not overlap."""
    random = np.random.default_rng([0, image_id])
    placed: list[tuple[int, tuple[int, int, int, int]]] = []
    for _ in range(4):
        label = int(random.integers(len(CLASSES)))
        width = int(random.integers(12, 30)) * 2 + 1  # odd, so that a pixel is the centre
        height = width + (2 * int(random.integers(-3, 4)) if label else 0)
        x, y = int(random.integers(_SIDE - width)), int(random.integers(_SIDE - height))
        if all(x >= c or y >= d or x + width <= a or y + height <= b for _, (a, b, c, d) in placed):
            placed.append((label, (x, y, x + width, y + height)))
    return placed


def _outline(label: int, box: tuple[int, int, int, int]) -> Segmentation:
    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    corners = {
        "circle": (np.stack([np.cos(angles), np.sin(angles)], 1) + 1) / 2,
        "rectangle": [(0, 0), (1, 0), (1, 1), (0, 1)],
        "triangle": [(0, 1), (1, 1), (0.5, 0)],
    }[CLASSES[label]]
    return [(np.subtract(box[2:], box[:2]) * corners + box[:2]).ravel().tolist()]


def _draw(image_id: int) -> bytes:
    random = np.random.default_rng([1, image_id])
    image = random.integers(0, 40, (_SIDE, _SIDE, 3), np.uint8) + random.integers(
        0, 60, 3, np.uint8
    )
    for label, (left, top, x1, y1) in _layout(image_id):
        colour = random.integers(120, 256, 3).tolist()
        right, bottom = x1 - 1, y1 - 1
        middle = (left + right) // 2
        if CLASSES[label] == "circle":
            cv2.circle(image, (middle, (top + bottom) // 2), middle - left, colour, cv2.FILLED)
        elif CLASSES[label] == "rectangle":
            cv2.rectangle(image, (left, top), (right, bottom), colour, cv2.FILLED)
        else:
            cv2.fillPoly(
                image, [np.array([(left, bottom), (right, bottom), (middle, top)])], colour
            )
    return cv2.imencode(".bmp", image)[1].tobytes()
