"""A broken or oversized label file is refused, with its name and its fault."""

import json
import os

import pytest

from mrfpn_jax import UserError
from tests.datasets import (
    LINE,
    NAMES,
    XML,
    coco,
    coco_of,
    load,
    write_files,
)

YOLO = {"data.yaml": f"train: .\n{NAMES}", "a.jpg": None, "a.txt": LINE}
BOMB = "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 10}">' for n in range(1, 10))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.xml": "<annotation>"}, r"a\.xml \(not well-formed"),
        ({"a.xml": "<annotation><object><name>x</name></object></annotation>"}, "no <bndbox>"),
        ({"a.xml": XML.replace(">11<", ">1,100<")}, "<xmin> must be a number"),
        (
            {"a.xml": f'<!DOCTYPE a [<!ENTITY e0 "ha">{BOMB}]><annotation>&e9;</annotation>'},
            "entities",
        ),
        ({"a.xml": XML, "a.png": None}, "fit several images"),
        ({"a.json": coco({"a.jpg": [{"category_id": 5}]})}, "category_id 5"),
        ({"a.json": coco({"a.jpg": [{"image_id": 9}]})}, "image_id 9"),
        (
            {"a.json": coco({"a.jpg": [{"bbox": [1, 2, 3]}]})},
            r"annotations\[0\] is not four numbers",
        ),
        (
            {"a.json": coco({"a.jpg": [{"bbox": [1, 2, float("nan"), 4]}]})},
            r"annotations\[0\]\.bbox\[2\]",
        ),
        ({"a.json": coco({"a.jpg": [{"bbox": [0.1, 0.2, 0.3, 0.4]}]})}, "fractions of the image"),
        ({"a.json": coco({"a.jpg": [{"bbox": [30, 20, 70, 55]}] * 5})}, "right and bottom edges"),
        ({"a.json": json.dumps(coco_of("a.jpg"))[:-20]}, "not valid JSON"),
        ({"train.json": "", "val.json": coco_of("a.jpg")}, r"train\.json is not valid JSON"),
        ({"a.json": coco_of("a\0.jpg")}, "too many images are missing"),
        ({"a.txt": LINE, "classes.txt": "\n"}, r"classes\.txt is empty"),
        ({"a.json": coco_of("b.jpg"), "x/b.jpg": None, "y/b.jpg": None}, "the same names are in"),
        (YOLO | {"a.txt": f"{LINE}\n0 30 37.5 40 35"}, r"look like pixels.*a\.txt, line 3"),
        (YOLO | {"a.txt": "2 .5 .5 .2 .2"}, r"a\.txt, line 1 \(class 2 has no name"),
        (YOLO | {"a.txt": "0 .9 .5 .5 .2 .2"}, "5 numbers follow the class"),
        (YOLO | {"a.txt": "0 .5 nan .2 .2"}, r"line 1 \(numbers must follow"),
        ({"one/data.yaml": NAMES, "two/data.yaml": NAMES}, "Set data.source to one of these"),
        (YOLO | {"classes.txt": "dog\ncat"}, r"'cat' is class 0 in .*data\.yaml, but 1 in"),
        (YOLO | {"data.yaml": f"train: .\nnc: 3\n{NAMES}"}, "nc is 3, but there are 2 names"),
        (YOLO | {"data.yaml": "train: .\nnames:\n 0: cat\n 0: dog"}, "line 4 repeats 0"),
        (YOLO | {"data.yaml": f"train: /gone/train\n{NAMES}"}, "train is /gone/train, but nothing"),
        (YOLO | {"data.yaml": "train: .\nnames: !!python/object/apply:os.getcwd []"}, "YAML tag"),
        (
            YOLO | {"data.yaml": "a: &a [x, x]\nb: &b [*a, *a]\ntrain: .\nnames: [*b, *b]"},
            "names must be",
        ),
        (YOLO | {"data.yaml": "names: " + "[" * 5000}, "not valid YAML"),
        ({"a.txt": LINE, "classes.txt": "café".encode("cp1252")}, "Save it as UTF-8"),
    ],
)
def test_a_broken_file_is_named_with_its_fault(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        load(write_files(tmp_path, {"a.jpg": None, **files}))


@pytest.mark.parametrize(
    ("name", "size"), [("a.json", 9 << 30), ("a.xml", 33 << 20), ("data.yaml", 3 << 20)]
)
def test_a_file_past_its_limit_is_refused_unread(tmp_path, name, size):
    write_files(tmp_path, {"a.jpg": None, name: '<annotation> "images" "categories"'})
    os.truncate(tmp_path / name, size)
    with pytest.raises(UserError, match="such a file may have"):
        load(tmp_path)
