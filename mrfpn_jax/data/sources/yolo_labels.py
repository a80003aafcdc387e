"""YOLO label files and their images, to a split."""

import math
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mrfpn_jax.data.cache import cached_for_each
from mrfpn_jax.data.findings import Finding
from mrfpn_jax.data.orientation import turn_sizes
from mrfpn_jax.data.probes import probe
from mrfpn_jax.data.records import NO_MASK, Objects, Segmentation, Split
from mrfpn_jax.data.sources.per_image import image_ids, lacking_labels
from mrfpn_jax.data.sources.yolo_files import Labels, read_labels

# A fraction may pass 1 where a box reaches over the border, but not by this much.
_LARGEST_FRACTION = 2


class Classes(NamedTuple):
    names: dict[int, str]  # empty where the data set names none
    file: str


def read_split(
    name: str,
    files: Sequence[str],
    label_files: Sequence[str],
    classes_of: Callable[[str], Classes],
    has_keypoints: bool,
) -> Split:
    """`label_files` has "" for an image without one. `classes_of` takes a label's folder."""
    present = [n for n, file in enumerate(label_files) if file]
    parsed = cached_for_each(
        "Reading labels", [label_files[n] for n in present], Labels, read_labels
    )
    probes = probe(files)
    sizes = turn_sizes(probes.sizes, probes.orientations)
    folders = dict.fromkeys(os.path.dirname(label_files[n]) for n in present)
    # Folders may list their classes in different orders, so they are matched by name.
    named = {(key, own) for folder in folders for key, own in classes_of(folder).names.items()}
    label = {pair: position for position, pair in enumerate(sorted(named))}

    rows, outlines, findings = [], list[np.ndarray | None](), []
    for position, labels in zip(present, parsed, strict=True):
        file, (height, width) = label_files[position], sizes[position].tolist()
        if isinstance(labels, OSError) or labels.fault:
            cause = labels.strerror if isinstance(labels, OSError) else labels.fault
            findings.append(Finding("bad_labels", file, cause or ""))
            continue
        classes, values, end = classes_of(os.path.dirname(file)), np.frombuffer(labels.values), 0
        for word, line, length in zip(labels.classes, labels.lines, labels.lengths, strict=True):
            numbers = values[end : (end := end + length)]
            try:
                pair = _class(word, classes)
                box, outline = _shape(numbers[:4] if has_keypoints else numbers)
            except ValueError as error:
                findings.append(Finding("bad_labels", f"{file}, line {line}", str(error)))
                continue
            if max(box) > _LARGEST_FRACTION:
                shown = " ".join(f"{value:g}" for value in numbers[:4])
                findings.append(
                    Finding("yolo_pixels", f"{file}, line {line}", shown, files[position])
                )
                continue
            area = math.nan if outline is None else _enclosed(outline) * height * width or math.nan
            rows.append((position, *box, label.setdefault(pair, len(label)), area, False, False))
            outlines.append(outline)

    table = np.array(rows).reshape(-1, 9)
    scales = sizes[table[:, 0].astype(int), ::-1]
    table[:, 1:5] *= np.tile(scales, 2)

    def read_mask(key: int) -> Segmentation:
        return [(outlines[key] * scales[key]).ravel().tolist()]

    pairs = sorted(label)
    place = {pair: position for position, pair in enumerate(pairs)}
    table[:, 5] = np.array([place[pair] for pair in label])[table[:, 5].astype(int)]
    keys = np.array([NO_MASK if ring is None else n for n, ring in enumerate(outlines)], np.int64)
    ids_agree = len({key for key, _ in pairs}) == len(pairs)
    split = Split(
        name=name,
        classes=tuple(own for _, own in pairs),
        class_ids=tuple(key for key, _ in pairs) if ids_agree else None,
        categories=dict(pairs) if ids_agree else {},
        image_ids=image_ids(files),
        files=files,
        sizes=sizes,
        objects=Objects.from_rows(table, keys),
        read_mask=read_mask,
        labelled=bool(present),
    ).noting(findings)
    has_labels = np.array(list(map(bool, label_files)), bool)
    return lacking_labels(split, has_labels, "background_image") if present else split


def _class(word: str, classes: Classes) -> tuple[int, str]:
    try:
        value = float(word)
    except ValueError:
        if pairs := [pair for pair in classes.names.items() if pair[1] == word]:
            return pairs[0]
        value = math.nan
    if not value.is_integer() or value < 0:
        raise ValueError(f"the class must be a number from 0, not {word[:40]!r}")
    if (key := int(value)) not in classes.names and classes.names:
        raise ValueError(
            f"class {key} has no name: {classes.file} names {len(classes.names)}, counted from "
            f"{min(classes.names)}"
        )
    return key, classes.names.get(key, str(key))


def _shape(numbers: np.ndarray) -> tuple[list[float], np.ndarray | None]:
    """The corners as fractions, and the polygon [P, 2] if the line is one."""
    # CVAT adds a track's number after the box.
    if len(numbers) == 4 or (len(numbers) == 5 and numbers[4].is_integer()):
        x, y, width, height = numbers[:4].tolist()
        return [x - width / 2, y - height / 2, x + width / 2, y + height / 2], None
    if len(numbers) < 6 or len(numbers) % 2:
        raise ValueError(
            f"{len(numbers)} numbers follow the class; a box has 4, and a polygon 2 for each corner"
        )
    outline = numbers.reshape(-1, 2)
    return [*outline.min(0).tolist(), *outline.max(0).tolist()], outline


def _enclosed(outline: np.ndarray) -> float:
    x, y = (outline - outline[0]).T
    return abs(float(x[:-1] @ y[1:] - x[1:] @ y[:-1])) / 2
