"""COCO's box metrics, by pycocotools."""

import contextlib
import io
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mrfpn_jax.data.records import Split
from mrfpn_jax.evaluation.results import Results, to_xywh

METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


def score_coco(results: Results, split: Split) -> dict[str, Any]:
    """The twelve figures and `per_class` AP, as fractions; None where there is no object."""
    objects, boxes = split.objects, to_xywh(results.boxes)
    # pycocotools breaks ties in score by image id, so our numbers keep the order of the ids.
    number = np.argsort(np.argsort(np.array(split.image_ids)))
    with contextlib.redirect_stdout(io.StringIO()):
        truth = _dataset(
            split,
            image_id=number[objects.image],
            category_id=objects.labels,
            bbox=to_xywh(objects.boxes),
            iscrowd=objects.crowd,
            # An area outside every range is ignored, and so is a match to it: VOC's "difficult".
            area=np.where(objects.difficult, -1, objects.areas),
        )
        found = _dataset(
            split,
            image_id=number[results.image],
            category_id=results.labels,
            bbox=boxes,
            area=boxes[:, 2] * boxes[:, 3],
            score=results.scores,
        )
        evaluation = COCOeval(truth, found, "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    per_class = evaluation.eval["precision"][:, :, :, 0, -1].mean((0, 1))
    return {
        **dict(zip(METRICS, map(_defined, evaluation.stats), strict=True)),
        "per_class": dict(zip(split.classes, map(_defined, per_class), strict=True)),
    }


def _dataset(split: Split, **columns: np.ndarray) -> COCO:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    coco = COCO()
    coco.dataset = {
        "images": [{"id": number} for number in range(len(split))],
        "categories": [{"id": label} for label in range(len(split.classes))],
        # From 1: pycocotools takes id 0 for "no match".
        "annotations": [
            dict(zip(columns, row, strict=True), id=n) for n, row in enumerate(rows, 1)
        ],
    }
    coco.createIndex()
    return coco


def _defined(value: float) -> float | None:
    return None if value < 0 else float(value)
