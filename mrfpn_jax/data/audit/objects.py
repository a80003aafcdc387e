"""Checks of a split's boxes, crowds and class names."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from mrfpn_jax.data import limits
from mrfpn_jax.data.class_names import class_key, tidy_name
from mrfpn_jax.data.findings import Finding
from mrfpn_jax.data.records import NO_MASK, Split, box_areas

# Less than this over the border is rounding, and is clipped without a finding.
_ROUNDING = 0.5
_ENOUGH_TO_JUDGE = 5
_ALL_CROWD, _MANY_CROWDS = 0.9, 0.02  # COCO itself has 0.012


def check_labels(split: Split) -> Split:
    """The checks that need no image file. Those of boxes need the images' sizes."""
    return _check_boxes(check_scorable(split))


def check_scorable(split: Split) -> Split:
    """The checks without which no score is right. They leave every box as it is."""
    return _check_crowds(_check_counts(_merge_classes(split)))


def _merge_classes(split: Split) -> Split:
    """One class for each name, under the spelling and the id that most of its objects have."""
    uses = np.bincount(split.objects.labels, minlength=len(split.classes))
    groups = defaultdict(list)
    for label, name in enumerate(split.classes):
        groups[class_key(name)].append(label)
    renumber, chosen, findings = np.zeros(len(split.classes), np.int32), list[int](), []
    for labels in groups.values():
        renumber[labels] = len(chosen)
        chosen.append(max(labels, key=lambda label: uses[label]))
        if len(labels) > 1:
            spellings = ", ".join(f"{split.classes[n]!r}: {uses[n]:,}" for n in labels)
            findings.append(Finding("similar_classes", split.classes[chosen[-1]], spellings))
    classes, by_case = tuple(tidy_name(split.classes[n]) for n in chosen), defaultdict(list)
    for name in classes:
        by_case[name.casefold()].append(name)
    findings += [Finding("case_kept", ", ".join(names)) for names in by_case.values() if names[1:]]
    ids = split.class_ids
    return replace(
        split,
        classes=classes,
        class_ids=None if ids is None else tuple(ids[label] for label in chosen),
        objects=split.objects._replace(labels=renumber[split.objects.labels]),
    ).noting(findings)


def _check_crowds(split: Split) -> Split:
    crowd = split.objects.crowd
    share, count = crowd.sum() / max(len(crowd), 1), f"{crowd.sum():,} of {len(crowd):,} objects"
    if share >= _ALL_CROWD or (split.marks_masks_as_crowds and share > _MANY_CROWDS):
        objects = split.objects._replace(crowd=np.zeros_like(crowd))
        return replace(split, objects=objects).noting([Finding("all_crowd", count)])
    return split.noting([Finding("many_crowds", count)] if share > _MANY_CROWDS else [])


def _check_counts(split: Split) -> Split:
    counts = np.bincount(split.objects.image)
    return split.noting(
        Finding("too_many_objects", split.files[n], f"{counts[n]:,}")
        for n in np.flatnonzero(counts > limits.OBJECTS_IN_AN_IMAGE).tolist()
    )


def _check_boxes(split: Split) -> Split:
    objects = split.objects
    given, border = objects.boxes, np.tile(split.sizes[:, ::-1], 2)[objects.image]
    first, second = given[:, :2], given[:, 2:]
    ordered = np.concatenate([np.minimum(first, second), np.maximum(first, second)], 1)
    boxes = np.clip(ordered, 0, border)
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    # A click without a drag leaves a box of one pixel at most.
    empty = ~(np.minimum(width, height) > 0) | (np.maximum(width, height) <= 1)
    inverted = ((given[:, 0] > given[:, 2]) | (given[:, 1] > given[:, 3])) & ~empty
    over = np.zeros(len(boxes), bool)
    for corner in range(4):
        over |= np.abs(boxes[:, corner] - ordered[:, corner]) >= _ROUNDING
    if cause := _wrong_convention(given, border, empty, inverted, over):
        row = int(np.argmax(empty | inverted | over))
        file = split.files[objects.image[row]]
        return split.noting(
            [Finding("box_format", cause, image=file, box=tuple(given[row].tolist()))]
        )

    findings = [
        Finding(
            kind,
            split.files[objects.image[row]],
            f"{split.classes[objects.labels[row]]} at {', '.join(f'{v:g}' for v in given[row])}",
            box=tuple(ordered[row].tolist()),
        )
        for kind, rows in (
            ("empty_box", empty),
            ("inverted_box", inverted),
            ("box_over_border", over & ~empty),
        )
        for row in np.flatnonzero(rows)
    ]
    areas = np.where(
        (inverted | over) & (objects.masks == NO_MASK), box_areas(boxes), objects.areas
    )
    objects = objects._replace(boxes=boxes, areas=areas)
    return replace(split, objects=objects.where(~empty) if empty.any() else objects).noting(
        findings
    )


def _wrong_convention(
    boxes: np.ndarray, border: np.ndarray, empty: np.ndarray, inverted: np.ndarray, over: np.ndarray
) -> str:
    """A fault that most boxes share is not in the boxes, and repairing each would hide it."""
    count = len(boxes)
    if count and empty.all() and np.abs(boxes).max() <= 2:
        return "they look like fractions of the image, and must be pixels"
    if count < _ENOUGH_TO_JUDGE:
        return ""
    if over.sum() > max(0.1 * count, 2):
        sides = boxes[:, 2:] - boxes[:, :2]
        if ((sides >= boxes[:, :2]) & (sides <= border[:, 2:] + 1)).all(1).mean() > 0.98:
            return "their width and height look like the right and bottom edges"
    if inverted.sum() > max(0.3 * count, 2):
        ends = boxes[:, :2] + boxes[:, 2:]
        if ((boxes[:, 2:] > 0) & (ends <= border[:, 2:] + 2)).all(
            1
        ).mean() > 0.98 and not inverted.all():
            return "their right and bottom edges look like a width and height"
    if empty.sum() > max(0.25 * count, 3):
        return f"{empty.sum():,} of {count:,} are empty or outside their images"
    return ""
