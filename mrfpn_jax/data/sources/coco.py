"""COCO JSON, in the official layout or with one folder for each split."""

import json
import math
import os
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mrfpn_jax.data.images import checked_sizes, file_reader
from mrfpn_jax.data.records import Objects, Source, Split
from mrfpn_jax.errors import UserError, some_of

_PREFIXES = ("image_info_", "instances_")
_FOLDER_FILE = "_annotations.coco.json"


def find(path: Path) -> list[Source]:
    """The source in a folder, or in one annotation file."""
    if path.is_file():
        files = [path] if path.suffix.lower() == ".json" else []
    else:
        patterns = (*(f"annotations/{prefix}*.json" for prefix in _PREFIXES), f"*/{_FOLDER_FILE}")
        files = [file for pattern in patterns for file in sorted(path.glob(pattern))]
    splits = {_split_name(file): partial(_read, file) for file in files}
    return [Source(path.stem, splits)] if splits else []


def _split_name(file: Path) -> str:
    if file.name == _FOLDER_FILE:
        return file.parent.name
    return file.stem.removeprefix(_PREFIXES[0]).removeprefix(_PREFIXES[1])


def _read(file: Path) -> Split:
    try:
        dataset = json.loads(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}.") from None
    try:
        split = from_dataset(dataset, _split_name(file), _locate_images(file, dataset["images"]))
    except KeyError as error:
        raise UserError(f"{file} is not in COCO's format: an entry lacks {error}.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{file}: {error}") from None
    return replace(split, sizes=checked_sizes(split.files, list(map(tuple, split.sizes.tolist()))))


def _locate_images(file: Path, images: list[dict[str, Any]]) -> list[str]:
    names = [image["file_name"].replace("\\", "/") for image in images]
    # test-dev2017 is a subset of test2017.
    split, root = _split_name(file).replace("-dev", ""), file.parents[1]
    folders = (file.parent, root / split, root / "images" / split, root / "images", root)
    folder = next((f for f in folders if any((f / name).is_file() for name in names[:100])), None)
    files = [os.path.join(folder or folders[1], name) for name in names]
    if missing := [
        name for name, path in zip(names, files, strict=True) if not os.path.isfile(path)
    ]:
        raise ValueError(f"Put its images in {folder or folders[1]}. Missing: {some_of(missing)}.")
    return files


def _is_box(box: Any) -> bool:
    try:
        return len(box) == 4 and math.isfinite(sum(map(float, box)))
    except (TypeError, ValueError):
        return False


def from_dataset(dataset: dict[str, Any], name: str, files: list[str]) -> Split:
    """A split from parsed COCO JSON. Categories that share a name are one class."""
    images, annotations = dataset["images"], dataset.get("annotations", [])
    position = {image["id"]: index for index, image in enumerate(images)}
    if len(position) < len(images):
        repeated = [key for key, n in Counter(image["id"] for image in images).items() if n > 1]
        raise ValueError(f"Images share the ids {some_of(repeated)}. Give each its own.")

    uses = Counter(annotation["category_id"] for annotation in annotations)
    categories = sorted(dataset["categories"], key=lambda category: category["id"])
    ids_by_name: dict[str, list[int]] = {}
    for category in categories:
        if category["name"] is None or not (class_name := str(category["name"]).strip()):
            raise ValueError(f"Category {category['id']} has no name.")
        ids_by_name.setdefault(class_name, []).append(category["id"])
    label = {key: index for index, keys in enumerate(ids_by_name.values()) for key in keys}

    def row(annotation: dict[str, Any]) -> tuple[float, ...]:
        image, category, box = annotation["image_id"], annotation["category_id"], annotation["bbox"]
        if image not in position:
            fault = f"has image_id {image!r}, which is not among the images"
        elif category not in label:
            fault = f"has category_id {category!r}, which is not among the categories"
        elif not _is_box(box):
            fault = f"has bbox {box}, which is not four numbers"
        else:
            x, y, width, height = map(float, box)
            area, crowd = annotation.get("area"), annotation.get("iscrowd") or 0
            area = math.nan if area is None else area
            return position[image], x, y, x + width, y + height, label[category], area, crowd, 0
        raise ValueError(f"Annotation {annotation.get('id')} {fault}.")

    return Split(
        name=name,
        classes=tuple(ids_by_name),
        class_ids=tuple(max(keys, key=uses.__getitem__) for keys in ids_by_name.values()),
        image_ids=list(position),
        files=files,
        sizes=np.array([(i["height"], i["width"]) for i in images], np.int32).reshape(-1, 2),
        objects=Objects.from_rows([row(annotation) for annotation in annotations]),
        read=file_reader(files),
        labelled=bool(annotations),
    )
