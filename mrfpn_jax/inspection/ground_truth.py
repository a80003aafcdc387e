"""A split as a COCO file."""

from typing import Any

import numpy as np

from mrfpn_jax.data import masks
from mrfpn_jax.data.records import NO_MASK, Split
from mrfpn_jax.evaluation.results import to_xywh
from mrfpn_jax.files import common_folder


def as_coco(split: Split) -> dict[str, Any]:
    """With the ids that results carry. File names start from `info.image_folder`."""
    split = split.with_classes((), None)
    assert split.class_ids is not None, "with_classes gives every split ids"
    folder = common_folder(split.files)
    objects = split.objects._replace(boxes=to_xywh(split.objects.boxes))
    rows = zip(*map(np.ndarray.tolist, objects), strict=True)
    return {
        "info": {"description": split.name, "image_folder": folder},
        "images": [
            {"id": key, "file_name": file.removeprefix(folder), "height": height, "width": width}
            for key, file, (height, width) in zip(
                split.image_ids, split.files, split.sizes.tolist(), strict=True
            )
        ],
        "categories": [
            {"id": key, "name": name}
            for key, name in zip(split.class_ids, split.classes, strict=True)
        ],
        "annotations": [
            {
                "id": number,
                "image_id": split.image_ids[image],
                "category_id": split.class_ids[label],
                "bbox": box,
                "area": area,
                "iscrowd": int(crowd),
                **({"difficult": 1} if difficult else {}),
                **({} if mask == NO_MASK else {"segmentation": _segmentation(split, mask)}),
            }
            for number, (image, box, label, area, crowd, difficult, mask) in enumerate(rows, 1)
        ],
    }


def _segmentation(split: Split, key: int) -> Any:
    if isinstance(given := split.read_mask(key), dict):
        return given
    return [ring.ravel().tolist() for ring in masks.polygons(given)]
