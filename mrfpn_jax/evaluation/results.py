"""A split's detections, and the files that they are written as."""

import io
import json
import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from mrfpn_jax.data.records import Split
from mrfpn_jax.files import AnyPath, write_atomically

_RESULTS_AT_A_TIME = 50_000


class Results(NamedTuple):
    """Every detection in a split, in its images' original pixels."""

    image: np.ndarray  # [D] positions in the split
    boxes: np.ndarray  # [D, 4]
    scores: np.ndarray  # [D]
    labels: np.ndarray  # [D] positions in the split's classes
    masks: Any = None  # [D] of RLE, if there are any

    def where(self, index: np.ndarray | slice) -> "Results":
        return Results(*(column[index] for column in self if column is not None))


def joined(parts: list[Results]) -> Results:
    columns = (column for column in zip(*parts, strict=True) if column[0] is not None)
    return Results(*map(np.concatenate, columns))


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    start, end = boxes[:, :2], boxes[:, 2:]
    # Where x + width was rounded, this gives back the width as it was written. An IoU that lies
    # on a threshold then falls on the same side as in pycocotools.
    written = (end - start).round(9)
    return np.concatenate([start, np.where(start + written == end, written, end - start)], 1)


def coco_results(results: Results, split: Split) -> Iterator[bytes]:
    """COCO's result format, with the source's own ids. In pieces, since there may be millions."""
    assert split.class_ids is not None, "with_classes gives every split ids"
    yield b"["
    for start in range(0, len(results.image), _RESULTS_AT_A_TIME):
        part = results.where(slice(start, start + _RESULTS_AT_A_TIME))
        columns = {
            "image_id": [split.image_ids[image] for image in part.image.tolist()],
            "category_id": [split.class_ids[label] for label in part.labels.tolist()],
            "bbox": to_xywh(part.boxes).tolist(),
            "score": part.scores.tolist(),
            **({} if part.masks is None else {"segmentation": part.masks}),
        }
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        yield (b", " if start else b"") + json.dumps(rows, allow_nan=False).encode()[1:-1]
    yield b"]\n"


def write_voc_submission(results: Results, split: Split, path: AnyPath) -> None:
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
