"""A split as a COCO file."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from mrfpn_jax.data import masks
from mrfpn_jax.data.records import NO_MASK, Split
from mrfpn_jax.evaluation.results import to_xywh
from mrfpn_jax.files import common_folder


def coco_text(split: Split) -> Iterator[bytes]:
    """In pieces, with the ids that results carry. File names start from `info.image_folder`."""
    split = split.with_classes((), None)
    assert split.class_ids is not None, "with_classes gives every split ids"
    folder, class_ids = common_folder(split.files), split.class_ids
    images = zip(split.image_ids, split.files, split.sizes.tolist(), strict=True)
    head = {
        "info": {"description": split.name, "image_folder": folder},
        "images": [
            {"id": key, "file_name": file.removeprefix(folder), "height": height, "width": width}
            for key, file, (height, width) in images
        ],
        "categories": [{"id": k, "name": n} for k, n in zip(class_ids, split.classes, strict=True)],
    }
    yield json.dumps(head).encode().removesuffix(b"}") + b', "annotations": ['
    objects = split.objects._replace(boxes=to_xywh(split.objects.boxes))
    rows = zip(*map(np.ndarray.tolist, objects), strict=True)
    for number, (image, box, label, area, crowd, difficult, mask) in enumerate(rows, 1):
        annotation = {
            "id": number,
            "image_id": split.image_ids[image],
            "category_id": class_ids[label],
            "bbox": box,
            "area": area,
            "iscrowd": int(crowd),
            **({"difficult": 1} if difficult else {}),
            **({} if mask == NO_MASK else {"segmentation": _segmentation(split, mask)}),
        }
        yield (b",\n" if number > 1 else b"\n") + json.dumps(annotation).encode()
    yield b"]}\n"


def _segmentation(split: Split, key: int) -> Any:
    if isinstance(given := split.read_mask(key), dict):
        return given
    return [ring.ravel().tolist() for ring in masks.polygons(given)]
