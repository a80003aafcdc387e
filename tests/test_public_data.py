"""The public data sets, against their published counts."""

import json

import numpy as np
import pytest

from mrfpn_jax.data.catalog import Catalog
from tests.datasets import contents, data_for, found, load


@pytest.mark.parametrize(
    ("name", "split", "images", "boxes", "empty", "classes"),
    [
        ("bccd", "train", 205, 2805, 1, 3),
        ("bccd", "val", 87, 1138, 1, 3),
        ("bccd", "test", 72, 945, 0, 3),
        ("tiny_coco", "train2017", 50, 470, 0, 80),
        ("tiny_coco", "val2017", 50, 382, 0, 80),
        ("chess", "train", 202, 2108, 0, 13),
        ("chess", "valid", 58, 386, 0, 13),
        ("chess", "test", 29, 376, 0, 13),
        ("facade", "train", 407, 12625, 0, 10),
        ("facade", "valid", 108, 3849, 0, 10),
        ("facade", "test", 83, 2842, 0, 10),
        ("aquarium", "train", 448, 3324, 1, 7),
        ("aquarium", "val", 127, 909, 0, 7),
        ("aquarium", "test", 63, 584, 2, 7),
        ("same100", None, 100, 273, 0, 20),
    ],
)
def test_published_counts(data, name, split, images, boxes, empty, classes):
    read = load(data / name, split)
    assert len(found(read, "empty_box")) == empty
    assert (len(read), len(read.objects.boxes), len(read.classes)) == (
        images,
        boxes - empty,
        classes,
    )


def test_voc_2007_has_its_published_objects_and_no_body_parts(data):
    train, test, *_ = data_for(data / "voc2007_small", "mrfpn_d1_voc")
    assert (train.name, len(train), test.name, len(test)) == ("trainval", 5011, "test", 2000)
    assert (len(train.classes), int((~train.objects.difficult).sum())) == (20, 12608)
    assert test.voc_year == 2007


def test_the_three_forms_of_one_data_set_agree_to_a_pixel(data):
    root = data / "same100"
    forms = [root / name for name in ("coco_format_v1", "pascalvoc_format", "yolo_format")]
    coco, *others = (contents(load(form, images=root / "images")) for form in forms)
    for other in others:
        assert other.keys() == coco.keys()
        for file, objects in coco.items():
            assert len(other[file]) == len(objects)
            for name, *box in objects:
                gaps = [np.abs(np.subtract(box, o[1:])).max() for o in other[file] if o[0] == name]
                assert min(gaps) <= 1
    first, *rest = (contents(data_for(form).eval).keys() for form in forms)
    assert rest == [first, first], "the same images are held out"


def test_a_name_on_two_ids_keeps_the_one_with_objects(data):
    split = Catalog(str(data / "facade")).load("valid")
    listed = json.loads((data / "facade/valid/_annotations.coco.json").read_text())["categories"]
    assert dict(zip(split.class_ids, split.classes, strict=True)) == {
        category["id"]: category["name"] for category in listed[1:]
    }


def test_platelets_are_too_small_until_the_advised_size(data):
    (finding,) = (
        f for f in data_for(data / "bccd", image_size=256).findings if f.kind == "small_objects"
    )
    assert (finding.where, "data.image_size=448" in finding.detail) == ("Platelets", True)
    assert not found(data_for(data / "bccd", image_size=448), "small_objects")
