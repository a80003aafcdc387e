"""Checks of a split's masks."""

from dataclasses import replace

import numpy as np

from mrfpn_jax.data import masks
from mrfpn_jax.data.findings import Finding
from mrfpn_jax.data.records import NO_MASK, Split
from mrfpn_jax.errors import UserError, some_of

# Drawing all of COCO's would hold up every start by most of a minute.
_CHECKED_BEFORE_A_RUN = 50_000
_MANY_DAMAGED = 0.05


def check_masks(split: Split, every: int = 1) -> Split:
    """Draws the masks. An object whose mask is damaged keeps its box."""
    objects, findings = split.objects, []
    keys = objects.masks.copy()
    for row in np.flatnonzero(keys != NO_MASK)[::every].tolist():
        try:
            masks.to_rle(split.read_mask(keys[row]), split.sizes[objects.image[row]])
        except ValueError as error:
            file, box = split.files[objects.image[row]], tuple(objects.boxes[row].tolist())
            findings.append(Finding("bad_mask", file, str(error), box=box))
            keys[row] = NO_MASK
    return replace(split, objects=objects._replace(masks=keys)).noting(findings)


def lacking_masks(name: str) -> UserError:
    return UserError(
        f"Mask R-CNN learns from masks, and {name} has none. Set data.source to COCO-format data "
        "with segmentations (for COCO itself, the folder with annotations/ and train2017/), or to "
        "YOLO polygons. For boxes alone: --config.model.head.name=faster_rcnn"
    )


def fit_for_masks(train: Split, evaluation: Split) -> list[Finding]:
    """What a model that learns masks will lack. Refuses if it has too little to learn from."""
    if not (count := int((train.objects.masks != NO_MASK).sum())):
        raise lacking_masks(train.name)
    every = -(-count // _CHECKED_BEFORE_A_RUN)
    damaged = check_masks(replace(train, findings=()), every).findings
    if len(damaged) * every > max(_MANY_DAMAGED * count, min(5, count - 1)):
        raise UserError(
            f"Too many of the {count:,} masks in {train.name} cannot be read: {some_of(damaged)}. "
            "Export them again; `inspect` lists them all."
        )
    return [*damaged, *_without_masks(train), *_without_masks(evaluation)]


def _without_masks(split: Split) -> list[Finding]:
    if not (bare := int(((split.objects.masks == NO_MASK) & ~split.objects.crowd).sum())):
        return []
    return [Finding("no_mask", f"{bare:,} of {len(split.objects.masks):,}", split=split.name)]
