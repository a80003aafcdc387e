"""Right and wrong detections at IoU 0.5, and the score threshold that balances them."""

from typing import Any, NamedTuple

import numpy as np

from mrfpn_jax.data.records import Objects
from mrfpn_jax.evaluation.results import Results
from mrfpn_jax.ops.boxes import area, iou

MATCH_IOU = 0.5


class Judged(NamedTuple):
    """Detections, best first."""

    results: Results
    matched: np.ndarray  # [D] the object that each one found, or -1
    counted: np.ndarray  # [D] False for one that is excused by a crowd or a difficult object


def wanted(objects: Objects) -> np.ndarray:
    return ~(objects.crowd | objects.difficult)


def judge(results: Results, objects: Objects, by_class: bool = True) -> Judged:
    """COCO's rule: each detection in turn takes the closest object that is still free."""
    results = results.where(np.argsort(-results.scores, kind="stable"))
    first = np.searchsorted(objects.image, results.image)
    count = np.searchsorted(objects.image, results.image, "right") - first
    is_wanted = wanted(objects)
    active, pairs = np.arange(len(first)), [np.zeros((0, 4))]
    for nth in range(count.max(initial=0)):
        active = active[nth < count[active]]
        is_rival = objects.labels[first[active] + nth] == results.labels[active]
        rows = active[is_rival] if by_class else active
        boxes, others = results.boxes[rows], objects.boxes[near := first[rows] + nth]
        overlap = iou(boxes, others)
        # A crowd excuses whatever lies mostly inside it.
        shared = overlap * (area(boxes) + area(others)) / (1 + overlap)
        overlap = np.where(objects.crowd[near], shared / np.maximum(area(boxes), 1e-9), overlap)
        table = np.column_stack([rows, ~is_wanted[near], -overlap, near])
        pairs.append(table[overlap >= MATCH_IOU])
    table = np.concatenate(pairs)
    matched, taken = np.full(len(first), -1), set[int]()
    for row, _, _, near in table[np.lexsort(table.T[::-1])].astype(int).tolist():
        if matched[row] < 0 and near not in taken:
            matched[row] = near
            if not objects.crowd[near]:
                taken.add(near)
    return Judged(results, matched, np.append(is_wanted, True)[matched])


def best_f1(results: Results, objects: Objects, by_class: bool = True) -> dict[str, Any]:
    """The threshold with the highest F1 over all classes. Scores that reach it are kept."""
    judged = judge(results, objects, by_class)
    scores, hits = judged.results.scores[judged.counted], judged.matched[judged.counted] >= 0
    if not hits.any():
        return dict.fromkeys(("threshold", "F1", "precision", "recall"))
    found, kept, total = hits.cumsum(), np.arange(1, len(hits) + 1), int(wanted(objects).sum())
    following = np.append(scores[1:], scores[-1] * 0.99)
    f1 = np.where(scores > following, 2 * found / (kept + total), 0)  # ties cannot be parted
    best = int(f1.argmax())
    return {
        # Half-way to the next score, so that rounding on another device changes nothing.
        "threshold": round(float(scores[best] + following[best]) / 2, 8),
        "F1": float(f1[best]),
        "precision": float(found[best] / kept[best]),
        "recall": float(found[best] / total),
    }
