"""One COCO JSON file as columns, which are cached."""

import functools
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import xxhash

from mrfpn_jax.data import masks
from mrfpn_jax.data.cache import cached
from mrfpn_jax.data.json_files import Id, IdIndex, contents_of, decode_json, plain_id
from mrfpn_jax.data.records import NO_MASK, Segmentation
from mrfpn_jax.data.sources.cvat import around_rotated
from mrfpn_jax.errors import UserError, some_of

# No mask can be written in fewer characters than "[0,0,1,1,0,1]"; "[]", "[[]]" and "null" are.
_SHORTEST_MASK = 13
_NO_BOX = (math.nan,) * 4
_FLAGS = {None: False, "": False, "0": False, "false": False, "1": True, "true": True}


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str | None = None
    coco_url: str | None = None  # LVIS has only this
    height: float | None = None
    width: float | None = None


class _Attributes(msgspec.Struct, gc=False):
    """CVAT's. It gives every object `occluded`."""

    occluded: Any = None
    rotation: Any = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, ...] | None = None
    # Left as text: parsing polygons is most of the cost of a file, and few are ever needed.
    segmentation: msgspec.Raw = msgspec.Raw()
    area: float | None = None
    iscrowd: bool | float | str | None = False
    difficult: bool | float | str | None = False
    attributes: _Attributes | list[Any] | str | float | None = None


class _Category(msgspec.Struct):
    id: Id
    name: str | int | None = None
    supercategory: Any = None


class _Dataset(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] | None = None
    info: Any = None


class Index(msgspec.Struct):
    image_ids: list[int | str]
    file_names: list[str]
    sizes: memoryview  # [N, 2] int32
    categories: list[tuple[int | str, str, str]]  # id, name, supercategory
    rows: memoryview  # [M, 9] float64, for `Objects.from_rows`; labels are positions in categories
    masks: memoryview  # [M] int64: the place in the file of each row that has a mask
    from_label_studio: bool
    from_cvat: bool
    digest: bytes  # of the file


class _MaskText(msgspec.Struct):
    ends: memoryview  # [M + 1] int64
    text: memoryview


def _parse(file: str, contents: memoryview) -> _Dataset:
    return decode_json(file, contents, _Dataset, "in COCO's format")


def read_index(file: str) -> Index:
    contents = contents_of(file)
    digest = xxhash.xxh3_128_digest(contents)

    def make() -> Index:
        dataset = _parse(file, contents)
        try:
            return _index(dataset, digest)
        except ValueError as error:
            raise UserError(f"{file}: {error}") from None

    return cached("coco", file, digest, Index, make)


def mask_reader(file: str, index: Index) -> Callable[[int], Segmentation]:
    """Masks are most of a file and few jobs need them, so they are indexed at their first use."""
    lock = threading.Lock()

    def make() -> _MaskText:
        if xxhash.xxh3_128_digest(contents := contents_of(file)) != index.digest:
            raise UserError(f"{file} has changed while it was in use. Run the command again.")
        text, ends = bytearray(), [0]
        for annotation in _parse(file, contents).annotations or ():
            text += annotation.segmentation
            ends.append(len(text))
        return _MaskText(np.array(ends, np.int64).data.cast("B"), memoryview(text))

    load = functools.cache(lambda: cached("coco-masks", file, index.digest, _MaskText, make))

    def read_mask(key: int) -> Segmentation:
        with lock:
            stored = load()
        start, end = np.frombuffer(stored.ends, np.int64)[key : key + 2]
        return msgspec.json.decode(stored.text[start:end])

    return read_mask


def _positions(entries: list[Any], plural: str) -> IdIndex:
    index = IdIndex((entry.id, position) for position, entry in enumerate(entries))
    if len(index) < len(entries):
        repeated = [key for key, n in Counter(entry.id for entry in entries).items() if n > 1]
        raise ValueError(f"{plural} share the ids {some_of(repeated)}. Give each its own.")
    return index


def _categories(listed: list[_Category]) -> list[_Category]:
    """In the order of their ids, and each once: merged files repeat them."""
    for category in listed:
        if category.name is None or not str(category.name).strip():
            raise ValueError(f"Category {category.id} has no name.")
    distinct = {(category.id, category.name): category for category in listed}
    return sorted(distinct.values(), key=lambda c: (len(str(plain_id(c.id))), str(c.id)))


def _flag(value: bool | float | str | None) -> bool:
    if isinstance(value, bool | float):
        return bool(value)
    if (flag := _FLAGS.get(value and value.strip().lower())) is None:
        raise ValueError(f"iscrowd and difficult must be 0 or 1, not {value!r}.")
    return flag


def _index(dataset: _Dataset, digest: bytes) -> Index:
    images, annotations = dataset.images, dataset.annotations or []
    categories, count = _categories(dataset.categories), len(annotations)

    def column(name: str) -> Iterable[Any]:
        return map(attrgetter(name), annotations)

    rows = np.empty((count, 9))
    for place, key, entries, plural in (
        (0, "image_id", images, "images"),
        (5, "category_id", categories, "categories"),
    ):
        index = _positions(entries, plural.capitalize())
        rows[:, place] = np.fromiter(map(index.__getitem__, column(key)), np.float64, count)
        if len(strangers := np.flatnonzero(rows[:, place] < 0)):
            ids = dict.fromkeys(repr(getattr(annotations[n], key)) for n in strangers)
            raise ValueError(
                f"{len(strangers):,} annotations have the {key} {some_of(ids)}, which is not "
                f"among the {plural}. Add the {plural}, or correct or remove the annotations."
            )
    boxes = [box or _NO_BOX for box in column("bbox")]
    if set(map(len, boxes)) - {4}:
        place = next(n for n, box in enumerate(boxes) if len(box) != 4)
        raise ValueError(f"The bbox of annotations[{place}] is not four numbers.")
    rows[:, 1:5] = np.fromiter(chain.from_iterable(boxes), np.float64, 4 * count).reshape(-1, 4)
    rows[:, 6] = np.array(list(column("area")), np.float64)
    for place, key in ((7, "iscrowd"), (8, "difficult")):
        flags = {value: _flag(value) for value in set(column(key))}
        rows[:, place] = np.fromiter(map(flags.__getitem__, column(key)), bool, count)

    given = np.nan_to_num(np.array([(i.height, i.width) for i in images], np.float64))
    sizes = given.round().clip(0, 2**31 - 1).astype(np.int32).reshape(-1, 2)
    has_mask = np.fromiter(map(len, column("segmentation")), np.int64, count) >= _SHORTEST_MASK
    _fill_from_masks(rows, annotations, sizes, has_mask)
    rows[:, 3:5] += rows[:, 1:3]
    from_cvat = False
    for place, attributes in enumerate(column("attributes")):
        if isinstance(attributes, _Attributes) and attributes.occluded is not None:
            from_cvat = True
            if isinstance(attributes.rotation, int | float) and attributes.rotation:
                rows[place, 1:5] = around_rotated(rows[place, 1:5].tolist(), attributes.rotation)
    order = np.argsort(rows[:, 0], kind="stable")  # once, and not at every start
    info = dataset.info if isinstance(dataset.info, dict) else {}
    return Index(
        image_ids=[plain_id(image.id) for image in images],
        file_names=[image.file_name or image.coco_url or str(image.id) for image in images],
        sizes=memoryview(sizes.tobytes()),
        categories=[(plain_id(c.id), str(c.name), str(c.supercategory)) for c in categories],
        rows=memoryview(rows[order].tobytes()),
        masks=memoryview(np.where(has_mask[order], order, NO_MASK).tobytes()),
        digest=digest,
        from_cvat=from_cvat,
        from_label_studio=info.get("contributor") == "Label Studio",
    )


def _fill_from_masks(
    rows: np.ndarray, annotations: list[_Annotation], sizes: np.ndarray, has_mask: np.ndarray
) -> None:
    """Gives an object that lacks its box or its area those of its mask."""
    lacks_box = ~np.isfinite(rows[:, 1:5]).all(1)
    rows[~(rows[:, 6] > 0) | np.isinf(rows[:, 6]), 6] = np.nan
    if len(hopeless := np.flatnonzero(lacks_box & ~has_mask)):
        raise ValueError(f"The bbox of annotations[{hopeless[0]}] is not four numbers.")
    for place in np.flatnonzero(has_mask & (lacks_box | np.isnan(rows[:, 6]))).tolist():
        row = rows[place]
        try:
            segmentation = msgspec.json.decode(annotations[place].segmentation)
            rle = masks.to_rle(segmentation, tuple(sizes[int(row[0])]))
        except ValueError as error:
            if lacks_box[place]:
                raise ValueError(f"annotations[{place}] has no bbox, and {error}.") from None
            continue
        if lacks_box[place]:
            row[1:5] = masks.extent(rle)
        if math.isnan(row[6]):
            row[6] = masks.area(rle) or math.nan
