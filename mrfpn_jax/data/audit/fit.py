"""Checks of a training and an evaluation split against each other and against the model."""

import numpy as np

from mrfpn_jax.config.image_size import ImageSize, enlarged
from mrfpn_jax.data.canvases import canvases, scales
from mrfpn_jax.data.findings import Finding
from mrfpn_jax.data.records import Split, box_areas

_MANY_SMALL, _MOST = 0.25, 0.9


def absent_classes(train: Split, evaluation: Split) -> list[Finding]:
    """`evaluation` must start with the classes of `train`."""
    scored = evaluation.class_counts()
    learned = np.pad(train.class_counts(), (0, len(scored) - len(train.classes)))
    cases = [("class_not_trained", train, (learned == 0) & (scored > 0))]
    if evaluation.labelled:
        cases.append(("class_not_evaluated", evaluation, (scored == 0) & (learned > 0)))
    return [
        Finding(kind, evaluation.classes[label], split=split.name)
        for kind, split, absent in cases
        for label in np.flatnonzero(absent)
    ]


def sides_on_canvas(split: Split, image_size: ImageSize) -> np.ndarray:
    """[M] the square root of each box's area, once its image is fitted to the canvas."""
    scale = scales(split.upright_sizes, canvases(image_size)).max(1)
    return np.sqrt(np.abs(box_areas(split.objects.boxes))) * scale[split.objects.image]


def small_objects(split: Split, image_size: ImageSize, smallest_side: float) -> list[Finding]:
    single = ~split.objects.crowd
    sides, labels = sides_on_canvas(split, image_size)[single], split.objects.labels[single]
    counts = split.class_counts()
    small = np.bincount(labels[sides < smallest_side], minlength=len(counts))
    by_class = np.split(sides[np.argsort(labels, kind="stable")], np.cumsum(counts))
    findings = []
    for label in sorted(np.flatnonzero(small > _MANY_SMALL * counts), key=lambda n: -small[n]):
        growth = smallest_side / np.quantile(by_class[label], 1 - _MOST, method="lower")
        size = enlarged(image_size, growth)
        remedy = f"data.image_size={size}" if size else "only cutting the images into tiles"
        (rows,) = np.nonzero(labels == label)
        row = np.flatnonzero(single)[rows[np.argsort(sides[rows])[small[label] // 2]]]
        findings.append(
            Finding(
                "small_objects",
                split.classes[label],
                f"{small[label]:,} of {counts[label]:,} are under {smallest_side:.0f} pixels; "
                f"{remedy} would reach {_MOST:.0%}",
                image=split.files[split.objects.image[row]],
                box=tuple(split.objects.boxes[row].tolist()),
                split=split.name,
            )
        )
    return findings


def too_full(split: Split, max_detections: int) -> list[Finding]:
    counts = np.bincount(split.objects.image[~split.objects.crowd])
    return [
        Finding("few_detections", split.files[n], f"{counts[n]:,} objects", split=split.name)
        for n in np.flatnonzero(counts > max_detections).tolist()
    ]
