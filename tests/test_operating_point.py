"""Thresholds, the merging of tiles, and files for COCO's server."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from mrfpn_jax.data.coco_names import COCO_IDS, COCO_NAMES
from mrfpn_jax.data.records import Objects
from mrfpn_jax.data.sources import shapes
from mrfpn_jax.evaluation.operating_point import best_f1
from mrfpn_jax.evaluation.results import Results
from mrfpn_jax.evaluation.submissions import submission_file, write_submission
from mrfpn_jax.prediction.tiles import merged, windows
from tests.helpers import plain_iou, random_boxes, read_json


def plain_f1(results, objects, threshold):
    taken, kept = set(), [n for n in np.argsort(-results.scores) if results.scores[n] >= threshold]
    for n in kept:
        same = (objects.image == results.image[n]) & (objects.labels == results.labels[n])
        free = [(plain_iou(results.boxes[n], objects.boxes[m]), m) for m in np.flatnonzero(same)]
        overlap, closest = max((x for x in free if x[1] not in taken), default=(0, None))
        taken |= {closest} if overlap >= 0.5 else set()
    return 2 * len(taken) / (len(kept) + len(objects.boxes))


@pytest.mark.parametrize("seed", range(5))
def test_the_threshold_has_the_best_f1(seed):
    random = np.random.default_rng(seed)
    image, labels = np.sort(random.integers(4, size=30)), random.integers(2, size=30)
    boxes, copied = random_boxes(random, 30, side=30), random.integers(30, size=60)
    objects = Objects.from_rows(np.column_stack([image, boxes, labels, np.zeros((30, 3))]))
    moved = boxes[copied] + np.tile(random.normal(0, 0.7, (60, 2)), 2)
    results = Results(image[copied], moved, random.uniform(size=60), labels[copied])
    best = best_f1(results, objects)
    assert best["F1"] == pytest.approx(max(plain_f1(results, objects, x) for x in results.scores))
    assert best["F1"] == pytest.approx(plain_f1(results, objects, best["threshold"]))


def test_crowds_and_difficult_objects_count_for_nothing():
    rows = [
        (0, 0, 0, 10, 10, 0, 1, 0, 0),
        (0, 50, 0, 99, 99, 0, 1, 1, 0),
        (0, 20, 0, 30, 9, 0, 1, 0, 1),
    ]
    boxes = np.array(
        [(60, 5, 70, 15), (80, 5, 90, 15), (20, 0, 30, 9), (0, 0, 10, 10), (0, 0, 9, 9.0)]
    )
    results = Results(
        np.zeros(5, int), boxes, np.array([0.9, 0.8, 0.7, 0.6, 0.2]), np.zeros(5, int)
    )
    objects = Objects.from_rows(rows)
    assert best_f1(results, objects) == {"threshold": 0.4, "F1": 1, "precision": 1, "recall": 1}
    assert best_f1(results.where(slice(0)), objects)["threshold"] is None


@pytest.mark.parametrize("seed", range(20))
def test_what_tiles_see_of_objects_merges_into_those_objects(seed):
    """A perfect detector that is blind in the whole picture. Some objects outgrow a tile."""
    random = np.random.default_rng(seed)
    size = tuple(random.integers(300, 700, 2).tolist())
    views, starts = windows(size, 200), random.uniform(0, 0.6, (6, 2)) * size[::-1]
    truth = np.hstack([starts, starts + random.uniform(0.05, 0.4, (6, 2)) * size[::-1]])
    seen = [
        (n, part, random.uniform(), label)
        for n, view in list(enumerate(views))[1:]
        for label, part in enumerate(truth.clip(view[:2] * 2, view[2:] * 2))
        if min(part[2:] - part[:2]) > 4
    ]
    found = merged(Results(*map(np.array, zip(*seen, strict=True))), views)
    assert sorted(found.labels) == list(range(6))
    assert all(
        plain_iou(*pair) > 0.85 for pair in zip(found.boxes, truth[found.labels], strict=True)
    )


def test_tiles_cover_the_picture_and_neighbours_stay_apart():
    views = windows((100, 260), 100)
    assert views == [(0, 0, 260, 100), *((x, 0, x + 100, 100) for x in (0, 53, 107, 160))]
    boxes = np.array([(60, 10, 75, 30), (76, 10, 91, 30)] * 2, float)
    found = merged(Results(np.array([1, 1, 2, 2]), boxes, np.ones(4), np.zeros(4, int)), views)
    assert found.boxes.tolist() == boxes[:2].tolist()


def test_cocos_server_gets_each_images_best_hundred(tmp_path):
    split = replace(shapes.source().splits["val"](), classes=COCO_NAMES, class_ids=COCO_IDS)
    scores, boxes = np.random.default_rng(0).uniform(size=150), np.tile((1.0, 2, 4, 8), (150, 1))
    write_submission(
        Results(np.arange(150) // 140, boxes, scores, np.full(150, 79)), split, tmp_path
    )
    with zipfile.ZipFile(tmp_path / submission_file(split)) as archive:
        found = json.loads(archive.read("detections_test-dev2017_mrfpn_results.json"))
    assert [x["score"] for x in found[:100]] == sorted(scores[:140])[::-1][:100]
    assert (len(found), found[0]["category_id"], found[0]["bbox"]) == (110, 90, [1, 2, 3, 6])
    assert submission_file(shapes.source().splits["val"]()) is None


def test_our_names_are_cocos(data):
    categories = read_json(data / "tiny_coco/annotations/instances_val2017.json")["categories"]
    assert dict(zip(COCO_IDS, COCO_NAMES, strict=True)) == {x["id"]: x["name"] for x in categories}
