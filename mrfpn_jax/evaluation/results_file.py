"""Anyone's detections in COCO's result format, matched to a split."""

import math
from collections import Counter
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from mrfpn_jax.console import say
from mrfpn_jax.data import masks
from mrfpn_jax.data.class_names import class_key
from mrfpn_jax.data.json_files import Id, IdIndex, contents_of, decode_json, plain_id
from mrfpn_jax.data.records import Split
from mrfpn_jax.data.sources.listing import stem
from mrfpn_jax.errors import UserError, some_of
from mrfpn_jax.evaluation.results import Results

_NO_BOX = (math.nan,) * 4
_IGNORED = -2


class Detection(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    score: float
    bbox: tuple[float, ...] | None = None
    segmentation: Any = None


class _Wrapped(msgspec.Struct):
    annotations: list[Detection]


def read_detections(file: str) -> list[Detection]:
    return parse_detections(file, contents_of(file))


def parse_detections(file: str, contents: Any) -> list[Detection]:
    found = decode_json(file, contents, list[Detection] | _Wrapped, "a list of COCO results")
    return found.annotations if isinstance(found, _Wrapped) else found


def image_index(split: Split) -> IdIndex:
    """Other tools name an image by its file, or by the number in that name."""
    index = IdIndex((key, _IGNORED) for key in split.left_out)
    stems = [stem(file.replace("\\", "/").rpartition("/")[2]) for file in split.files]
    # A file named 7.jpg must not stand in for an id 7 that the truth lacks.
    names = [key if s.isdecimal() else s for key, s in zip(split.image_ids, stems, strict=True)]
    numbers = [
        int(key) if isinstance(key, str) and key.isdecimal() else key for key in split.image_ids
    ]
    for aliases in (names, numbers):
        uses = Counter[Id](aliases)
        index.update((alias, n) for n, alias in enumerate(aliases) if uses[alias] == 1)
    index.update(zip(split.image_ids, range(len(split)), strict=True))
    return index


def to_results(detections: list[Detection], split: Split, file: str) -> Results:
    index, count = image_index(split), len(detections)
    image = np.fromiter((index[found.image_id] for found in detections), np.int64, count)
    for n in np.flatnonzero(image == -1).tolist():
        image[n] = index.get(stem(str(detections[n].image_id)), -1)
    if len(strangers := np.flatnonzero(image == -1)):
        ids = dict.fromkeys(repr(detections[n].image_id) for n in strangers)
        raise UserError(
            f"{file} has the image ids {some_of(ids)}, which are not in {split.name}. Its ids are "
            f"like {some_of(map(repr, split.image_ids[:3]))}. data.eval_split picks another split."
        )
    labels = _labels(detections, split, file)
    boxes = [found.bbox or _NO_BOX for found in detections]
    if set(map(len, boxes)) - {4}:
        boxes = [box if len(box) == 4 else _NO_BOX for box in boxes]
    corners = np.fromiter(chain.from_iterable(boxes), np.float64, 4 * count).reshape(-1, 4)
    scores = np.fromiter((found.score for found in detections), np.float64, count)
    (kept,) = np.nonzero((image >= 0) & (labels >= 0))

    found_masks = None
    if any(found.segmentation for found in detections):
        found_masks = [_mask(detections[n], n, split.sizes[image[n]], file) for n in kept.tolist()]
        for n, rle in zip(kept.tolist(), found_masks, strict=True):
            if not detections[n].bbox:
                corners[n] = masks.extent(rle)
    if len(bad := kept[~np.isfinite(corners[kept].sum(1) + scores[kept])]):
        raise UserError(f"{file}: detection {bad[0]} needs a score, and a bbox of four numbers.")
    corners[:, 2:] += corners[:, :2]
    results = Results(image, corners, scores, labels).where(kept)
    return results if found_masks is None else results._replace(masks=np.array(found_masks))


def _mask(found: Detection, place: int, size: tuple[int, ...], file: str) -> masks.Rle:
    try:
        return masks.to_rle(found.segmentation or [], size)
    except ValueError as error:
        raise UserError(f"{file}: detection {place} cannot be scored: {error}.") from None


def _labels(detections: list[Detection], split: Split, file: str) -> np.ndarray:
    """Below 0 for a category that has no class in the split."""
    place = {class_key(name): label for label, name in enumerate(split.classes)}
    index = IdIndex(
        (key, place.get(class_key(name), _IGNORED)) for key, name in split.categories.items()
    )
    own = {key: n for n, key in enumerate(split.class_ids or ()) if key is not None}
    index.update(own.items())
    uses = Counter(found.category_id for found in detections)
    if unknown := [key for key in uses if index[key] == -1]:
        listed = (
            f"{file} has category ids that {split.name} lacks: {some_of(map(plain_id, unknown))}"
        )
        if len(unknown) == len(uses) or _is_renumbered(list(uses), index, len(split.classes)):
            right = some_of(f"{key} for {split.classes[n]!r}" for key, n in own.items())
            raise UserError(
                f"{listed}. Its classes seem to be numbered in another way. Use {right}."
            )
        say(f"Note: {listed}. Those {sum(uses[key] for key in unknown):,} detections are ignored.")
    return np.fromiter(
        (index[found.category_id] for found in detections), np.int32, len(detections)
    )


def _is_renumbered(keys: list[Id], index: IdIndex, classes: int) -> bool:
    """Whether ids that do not all exist would, if shifted by one or taken as positions."""
    numbers = [int(key) for key in keys if str(plain_id(key)).isdecimal()]
    if len(numbers) < len(keys):
        return False
    shifted = any(all(index[key + shift] >= 0 for key in numbers) for shift in (-1, 1))
    return shifted or max(numbers) - (0 not in numbers) < classes
