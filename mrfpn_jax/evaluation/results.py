"""A split's detections, and the files that they are written as."""

import io
import tarfile
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from mrfpn_jax.data.records import Split
from mrfpn_jax.files import write_atomically


class Results(NamedTuple):
    """Every detection in a split, in its images' original pixels."""

    image: np.ndarray  # [D] positions in the split
    boxes: np.ndarray  # [D, 4]
    scores: np.ndarray  # [D]
    labels: np.ndarray  # [D] positions in the split's classes

    def where(self, index: np.ndarray) -> "Results":
        return Results(*(column[index] for column in self))


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    start, end = boxes[:, :2], boxes[:, 2:]
    # Where x + width was rounded, this gives back the width as it was written. An IoU that lies
    # on a threshold then falls on the same side as in pycocotools.
    written = (end - start).round(9)
    return np.concatenate([start, np.where(start + written == end, written, end - start)], 1)


def coco_results(results: Results, split: Split) -> list[dict[str, Any]]:
    """COCO's result format, with the source's own ids."""
    assert split.class_ids is not None, "with_classes gives every split ids"
    columns = (results.image, to_xywh(results.boxes), results.scores, results.labels)
    return [
        {
            "image_id": split.image_ids[image],
            "category_id": split.class_ids[label],
            "bbox": box,
            "score": score,
        }
        for image, box, score, label in zip(*(column.tolist() for column in columns), strict=True)
    ]


def write_voc_submission(results: Results, split: Split, path: Path) -> None:
    """The archive that the VOC server takes. comp4 is its track for ImageNet-trained models."""
    contents = io.BytesIO()
    with tarfile.open(fileobj=contents, mode="w:gz") as archive:
        for label, name in enumerate(split.classes):
            found = results.where(results.labels == label)
            inclusive = found.boxes + (1, 1, 0, 0)
            text = "".join(
                f"{split.image_ids[image]} {score:.6f} {x0:.2f} {y0:.2f} {x1:.2f} {y1:.2f}\n"
                for image, score, (x0, y0, x1, y1) in zip(
                    found.image, found.scores, inclusive, strict=True
                )
            ).encode()
            # A class name must not become a path.
            stem = f"comp4_det_{split.name.rpartition('/')[2]}_{quote(name, safe='')}"
            entry = tarfile.TarInfo(f"results/VOC{split.voc_year}/Main/{stem}.txt")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text))
    write_atomically(path, contents.getvalue())
