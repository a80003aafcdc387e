"""Each detector's targets against a plain NumPy version, which gives -1 for a negative anchor."""

from functools import cache, partial

import jax
import numpy as np
import pytest

from mrfpn_jax.ops.anchors import Anchors
from mrfpn_jax.ops.matching import by_overlap, by_range, by_statistics, joined, match

SIZE = (320, 416)
GRIDS = {level: (-(-SIZE[0] >> level), -(-SIZE[1] >> level)) for level in range(3, 8)}
RANGES = {3: (0, 64), 4: (64, 128), 5: (128, 256), 6: (256, 512), 7: (512, np.inf)}


def overlaps(box, anchors):
    shared = (np.minimum(box[2:], anchors[:, 2:]) - np.maximum(box[:2], anchors[:, :2])).clip(0)
    areas = (anchors[:, 2:] - anchors[:, :2]).prod(1) + (box[2:] - box[:2]).prod()
    return shared.prod(1) / (areas - shared.prod(1))


def centres(boxes):
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def efficientdet(levels, objects):
    table = np.array([overlaps(box, np.concatenate([*levels.values()])) for box in objects])
    chosen = np.where(table.max(0) >= 0.5, table.argmax(0), -1)
    for index in reversed(range(len(objects))):
        chosen[table[index].argmax()] = index
    return chosen


def retinanet(levels, objects):
    table = np.array([overlaps(box, np.concatenate([*levels.values()])) for box in objects])
    is_best = np.isclose(table, table.max(1, keepdims=True), 1e-6, 0).any(0)
    return np.where(is_best | (table.max(0) >= 0.5), table.argmax(0), -1)


def fcos(levels, objects, radius):
    chosen = []
    for level, anchors in levels.items():
        for point in centres(anchors):
            sides = np.concatenate([point - objects[:, :2], objects[:, 2:] - point], 1)
            suits = (sides.min(1) > 0) & (sides.max(1) >= RANGES[level][0])
            suits &= sides.max(1) <= RANGES[level][1]
            if radius:
                suits &= abs(point - centres(objects)).max(1) < radius * 2**level
            areas = np.where(suits, (objects[:, 2:] - objects[:, :2]).prod(1), np.inf)
            chosen.append(areas.argmin() if suits.any() else -1)
    return np.array(chosen)


def atss(levels, objects):
    anchors = np.concatenate([*levels.values()])
    level_of = np.repeat([*levels], [len(level) for level in levels.values()])
    chosen, best = np.full(len(anchors), -1), np.zeros(len(anchors))
    for index, box in enumerate(objects):
        order = np.linalg.norm(centres(anchors) - centres(box), axis=1).argsort(kind="stable")
        candidates = np.concatenate([order[level_of[order] == level][:9] for level in levels])
        ious = overlaps(box, anchors[candidates])
        for anchor, iou in zip(candidates, ious, strict=True):
            point = centres(anchors[anchor])
            inside = min(*(point - box[:2]), *(box[2:] - point)) > 0.01
            if inside and iou >= ious.mean() + ious.std(ddof=1) and iou > best[anchor]:
                chosen[anchor], best[anchor] = index, iou
    return chosen


def by_iou(claims):
    return lambda levels: by_overlap(joined(levels), 0.5, claims)


CELLS = Anchors(1, 1, ((1, 1),), "centred")
RULES = {
    "efficientdet": (Anchors(), by_iou("first"), efficientdet),
    "retinanet": (Anchors(layout="corner"), by_iou("ties"), retinanet),
    "fcos": (CELLS, partial(by_range, centre_radius=0), partial(fcos, radius=0)),
    "centre sampling": (CELLS, partial(by_range, centre_radius=1.5), partial(fcos, radius=1.5)),
    "atss": (Anchors(8, 1, ((1, 1),), "centred"), by_statistics, atss),
}


@cache
def matcher(name):
    anchors, rule, _ = RULES[name]
    levels = {n: x.astype(float) for n, x in anchors.by_level(SIZE, GRIDS).items()}
    count = sum(map(len, levels.values()))
    return levels, jax.jit(lambda boxes, valid: match(rule(levels), count, boxes, valid))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("slots", [3, 19])
@pytest.mark.parametrize("name", RULES)
def test_targets(name, slots, seed):
    random = np.random.default_rng(seed)
    sizes = np.exp(random.uniform(np.log(4), np.log(SIZE[::-1]), (3, slots, 2)))
    corners = random.random((3, slots, 2)) * (SIZE[::-1] - sizes)
    boxes = np.concatenate([corners, corners + sizes], 2)
    boxes[2, 1] = boxes[2, 0]
    # An empty image, one with padding between its objects, and a full one.
    valid = random.random((3, slots)) < np.array([[0], [0.5], [1]])
    boxes[1, ~valid[1]] = 0
    # In float64, so that both sides see the same ties.
    with jax.enable_x64():
        levels, assign = matcher(name)
        found = jax.device_get(assign(boxes, valid))
    for image, ours in enumerate(np.where(found.positive, found.slot, -1)):
        (present,) = np.nonzero(valid[image])
        chosen = RULES[name][2](levels, boxes[image, present]) if len(present) else -1
        np.testing.assert_array_equal(ours, np.append(present, -1)[chosen])
    assert found.positive[2].any()
