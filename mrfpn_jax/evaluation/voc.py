"""PASCAL VOC's mean average precision at IoU 0.5."""

from typing import Any

import numpy as np

from mrfpn_jax.data.records import Objects, Split
from mrfpn_jax.evaluation.results import Results
from mrfpn_jax.ops.boxes import iou

_MATCH_IOU = 0.5
_PROTOCOL_NAMES = {"11-point": "VOC2007 11-point", "all-point": "VOC2010+ all-point"}
_FIRST_ALL_POINT_YEAR = 2010


def score_voc(results: Results, split: Split, metric: str | None = None) -> dict[str, Any]:
    """`metric` is "11-point" or "all-point"; by default, that of the split's year."""
    if metric is None:
        metric = "11-point" if 0 < (split.voc_year or 0) < _FIRST_ALL_POINT_YEAR else "all-point"
    results = results.where(np.argsort(-results.scores, kind="stable"))
    # VOC has no crowds, and "difficult" is the nearest thing.
    truth = split.objects._replace(difficult=split.objects.difficult | split.objects.crowd)
    hit, ignored = _judge(results, truth)
    per_class: dict[str, float | None] = {}
    for label, name in enumerate(split.classes):
        objects = int(((truth.labels == label) & ~truth.difficult).sum())
        hits = hit[(results.labels == label) & ~ignored]
        per_class[name] = _average_precision(hits, objects, metric) if objects else None
    defined = [value for value in per_class.values() if value is not None]
    return {
        "voc_mAP": float(np.mean(defined)) if defined else None,
        "voc_protocol": _PROTOCOL_NAMES[metric],
        "voc_per_class": per_class,
    }


def _judge(results: Results, objects: Objects) -> tuple[np.ndarray, np.ndarray]:
    """Which detections (best first) are true positives, and which found a difficult object."""
    first = np.searchsorted(objects.image, results.image)
    count = np.searchsorted(objects.image, results.image, "right") - first
    # Each detection goes to its closest object of the same class, even if that one is taken.
    closest, closest_iou = np.full(len(first), -1), np.full(len(first), _MATCH_IOU)
    active = np.arange(len(first))
    for nth in range(count.max(initial=0)):
        active = active[nth < count[active]]
        rows = active[objects.labels[first[active] + nth] == results.labels[active]]
        overlap = iou(results.boxes[rows], objects.boxes[first[rows] + nth])
        better = overlap > closest_iou[rows]
        closest[rows[better]], closest_iou[rows[better]] = (
            first[rows[better]] + nth,
            overlap[better],
        )
    hit = np.zeros(len(first), bool)
    hit[np.unique(closest, return_index=True)[1]] = True
    return hit & (closest >= 0), np.append(objects.difficult, False)[closest]


def _average_precision(hits: np.ndarray, objects: int, metric: str) -> float:
    found = np.cumsum(hits)
    precision = found / np.arange(1, len(hits) + 1)
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    if metric == "all-point":
        return float(best_from_here[hits].sum() / objects)
    # In whole numbers, since 3 * 0.1 > 0.3.
    reached_at = np.searchsorted(10 * found, np.arange(11) * objects)
    return float(np.append(best_from_here, 0)[reached_at].mean())
