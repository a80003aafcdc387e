"""Every layout that is read gives the same images and boxes."""

import json
import os
import unicodedata

import numpy as np
import pytest
from pycocotools import mask as reference

from mrfpn_jax import UserError
from mrfpn_jax.data import masks
from mrfpn_jax.data.catalog import Catalog
from mrfpn_jax.data.images import load_image
from tests.datasets import (
    CAT,
    LINE,
    NAMES,
    XML,
    coco,
    coco_of,
    contents,
    found,
    load,
    voc_xml,
    write_coco,
    write_files,
    write_picture,
    write_voc,
)

BOX = [("cat", 10, 20, 50, 55)]

# In each, the files that are not text, and not under "decoy", are the images of train and val.
LAYOUTS = {
    "coco official": {
        "annotations/instances_train2017.json": coco_of("1.jpg"),
        "annotations/instances_val2017.json": coco_of("1.jpg"),
        "annotations/captions_val2017.json": {"images": [], "annotations": [{"caption": "x"}]},
        "train2017/1.jpg": None, "val2017/1.jpg": None,
    },
    "coco from cvat": {
        "annotations/instances_Train.json": coco_of("day 1/a.jpg"),
        "annotations/instances_Validation.json": coco_of("day 1/a.jpg"),
        "images/Train/day 1/a.jpg": None, "images/Validation/day 1/a.jpg": None,
    },
    "coco from roboflow": {
        "train/_annotations.coco.json": coco_of("a.jpg"), "train/a.jpg": None,
        "valid/_annotations.coco.json": coco_of("a.jpg"), "valid/a.jpg": None,
    },
    "coco with another machine's paths": {
        "my_train_set.json": coco_of("C:\\Users\\Zoë\\train\\a.JPG"),
        "val.json": coco_of("../../label-studio/media/upload/1/b%20c.jpg"),
        "pictures/1/a.jpg": None, "pictures/1/b c.jpg": None, "package.json": {"name": "x"},
    },
    "voc in split folders": {
        "train/a.xml": XML, "train/a.jpg": None, "valid/a.xml": XML, "valid/a.png": None,
    },
    "voc in sibling folders": {
        "labels/train/a.xml": XML, "labels/val/a.xml": XML,
        "images/train/a.JPG": None, "images/val/a.jpeg": None,
    },
    "voc in siblings in split folders": {
        "train/xml/a.xml": XML, "train/img/a.jpg": None,
        "test/xml/a.xml": XML, "test/img/a.jpg": None,
    },
    "voc with lists": {
        "ImageSets/Main/train.txt": "sub\\a.1.jpg\r\n\r\n", "ImageSets/Main/val.txt": "\ufeffb \n",
        "ImageSets/Main/cat_train.txt": "a.1 -1\n",
        "Annotations/sub/a.1.xml": XML, "Annotations/b.XML": XML,
        "JPEGImages/sub/a.1.jpg": None, "JPEGImages/b.jpg": None, "decoy/b.png": None,
    },
    "voc that names its images": {
        "train/renamed.xml": voc_xml([CAT], file_name="a.jpg"), "train/a.jpg": None,
        "val/b.xml": voc_xml([CAT], file_name="stale.jpg"), "val/b.jpg": None,
    },
    "ultralytics": {
        "data.yaml": "path: ../datasets/pets\ntrain: images/train\nval: images/val\ntest:\n"
        "names:\n\t1: dog\n\t0:\xa0cat\ndownload: touch never\n",
        "images/train/a.jpg": None, "labels/train/a.txt": LINE,
        "images/val/a.jpg": None, "labels/val/a.txt": LINE,
    },
    "yolo from roboflow": {
        "data.yaml": f"train: ../train/images\nval: ../valid/images\nnc: 2\n{NAMES}"
        "test: ../test/images\n",
        "train/images/a.rf.1.jpg": None, "train/labels/a.rf.1.txt": LINE,
        "valid/images/a.rf.2.jpg": None, "valid/labels/a.rf.2.txt": LINE,
    },
    "yolo from windows": {
        "pets.yml": f"train: D:\\Data\\Train\\Images\nval:\n  - D:\\Data\\Val\n{NAMES}",
        "train/images/a.jpg": None, "train/labels/a.txt": LINE,
        "val/images/a.jpg": None, "val/labels/a.txt": LINE,
    },
    "yolo with list files": {
        "data.yaml": f"path: ./\ntrain: train.txt\nval: /content/pets/val.txt\n{NAMES}",
        "train.txt": "./images/all/a.jpg\n", "val.txt": "/content/pets/images/all/b.jpg\n",
        "images/all/a.jpg": None, "images/all/b.jpg": None,
        "labels/all/a.txt": LINE, "labels/all/b.txt": LINE,
    },
    "darknet": {
        "obj.names": "cat\ndog\n", "obj.data": "classes = 2\n",
        "train.txt": "data/obj_train_data/a.jpg\n", "valid.txt": "data/obj_valid_data/a.jpg\n",
        "obj_train_data/a.jpg": None, "obj_train_data/a.txt": LINE,
        "obj_valid_data/a.jpg": None, "obj_valid_data/a.txt": LINE,
    },
    "labelimg, with classes in another order in each folder": {
        "train/classes.txt": "cat\ndog\n", "train/a.jpg": None, "train/a.txt": LINE,
        "val/classes.txt": "dog\ncat\n", "val/a.jpg": None, "val/a.txt": "1" + LINE[1:],
    },
    "yolo with labels apart, and images in one folder": {
        "classes.txt": "cat\n", "labels/train/a.txt": LINE, "labels/val/b.txt": LINE,
        "images/a.jpg": None, "images/b.jpg": None,
    },
    "yolo poses": {
        "data.yaml": f"train: train\nval: val\nkpt_shape: [1, 2]\n{NAMES}",
        "train/a.jpg": None, "train/a.txt": LINE.strip() + " 0.1 0.1",
        "val/a.jpg": None, "val/a.txt": LINE.strip() + " 0.9 0.9",
    },
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout(tmp_path, layout):
    files = LAYOUTS[layout]
    litter = {f"__MACOSX/{name}": b"\0\5\26\7" for name in files}
    for folder, name in map(os.path.split, files):
        litter |= {
            os.path.join(folder, f"._{name}"): b"\0\5",
            os.path.join(folder, ".DS_Store"): b"\0",
        }
    root = write_files(tmp_path / "my données", files | litter)
    before = sorted(root.rglob("*"))
    catalog = Catalog(str(root))
    splits = [catalog.load(name) for name in catalog.usual.pair("07+12")]
    images = [name for name, text in files.items() if text is None and "decoy" not in name]
    assert [contents(split, root) for split in splits] == [{name: BOX} for name in images]
    assert sorted(root.rglob("*")) == before


@pytest.mark.parametrize(
    "labels",
    [{"a.json": coco_of("a.jpg")}, {"a.xml": XML}, {"a.txt": LINE, "classes.txt": "cat"}],
    ids=["coco", "voc", "yolo"],
)
def test_images_that_lie_apart(tmp_path, labels):
    root = write_files(tmp_path / "deep/down/export", labels)
    write_files(tmp_path, {"disk/photos/a.jpg": None})
    with pytest.raises(UserError, match=r"set data\.images"):
        load(root)
    assert contents(load(root, images=tmp_path / "disk")) == {"a.jpg": BOX}
    write_files(tmp_path, {"deep/down/images/a.jpg": None})
    assert contents(load(root), tmp_path) == {"deep/down/images/a.jpg": BOX}
    assert contents(load(root, images=tmp_path / "disk"), tmp_path) == {"disk/photos/a.jpg": BOX}


def test_images_under_a_wrong_extension_or_none(tmp_path):
    names = {"a.jpg": "PNG", "b.png": "HEIF", "c": "JPEG", "d.bin": "WEBP"}
    for name, format in names.items():
        write_picture(tmp_path / "train" / name, format=format)
    write_files(tmp_path / "train", {"labels.json": coco_of(*names), "audit.json": "the user's"})
    split = load(tmp_path)
    assert contents(split) == dict.fromkeys(names, BOX)
    assert {load_image(split, n).shape for n in range(4)} == {(60, 80, 3)}


def test_accents_match_however_they_are_composed(tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "Café 1.jpg") for form in ("NFC", "NFD"))
    write_files(tmp_path, {"a.json": coco_of(composed.replace(" ", "\xa0")), decomposed: None})
    assert contents(load(tmp_path)) == {decomposed: BOX}


def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path):
    names = [f"{n}.jpg" for n in range(5)]
    files = {f"images/{split}/{name}": None for split in ("train", "val") for name in names}
    del files["images/val/3.jpg"]
    write_files(tmp_path, files | {f"{s}.json": coco_of(*names) for s in ("train", "val")})
    val = load(tmp_path, "val")
    assert list(contents(val, tmp_path)) == [f"images/val/{n}.jpg" for n in (0, 1, 2, 4)]
    assert found(val, "missing_image") == ["3.jpg"]


def test_frames_of_several_videos_keep_their_folders(tmp_path):
    files = {f"{video}/img/1.jpg": None for video in "xy"}
    write_files(tmp_path, files | {"x/xml/1.xml": XML, "y/xml/1.xml": voc_xml([])})
    split = load(tmp_path)
    assert contents(split, tmp_path) == {"x/img/1.jpg": BOX, "y/img/1.jpg": []}
    assert len(set(split.image_ids)) == 2


@pytest.mark.parametrize("lost", "xy")
def test_labels_never_take_another_videos_frames(tmp_path, lost):
    files = {
        "x/labels/1.txt": LINE,
        "y/labels/1.txt": "",
        "x/images/1.jpg": None,
        "y/images/1.jpg": None,
    }
    del files[f"{lost}/images/1.jpg"]
    split = load(write_files(tmp_path, {"classes.txt": "cat", **files}))
    assert contents(split, tmp_path) == (
        {"y/images/1.jpg": []} if lost == "x" else {"x/images/1.jpg": BOX}
    )


def test_a_listed_background_does_not_take_its_namesakes_labels(tmp_path):
    files = {f"Images/{folder}/1.jpg": None for folder in ("a", "b", "bg", "t")}
    files |= {"Labels/a/1.txt": LINE, "Labels/b/1.txt": LINE, "obj.names": "cat"}
    files |= {"train.txt": "images/a/1.jpg\nimages/bg/1.jpg", "test.txt": "images/t/1.jpg"}
    write_files(tmp_path, files)
    assert contents(load(tmp_path, "train"), tmp_path) == {
        "Images/a/1.jpg": BOX,
        "Images/bg/1.jpg": [],
    }
    assert not load(tmp_path, "test").labelled


def test_a_stray_file_in_another_format_does_not_hide_the_data(tmp_path):
    write_files(tmp_path, {"a.xml": XML, "a.jpg": None, "data.yaml": "- not: ours"})
    assert contents(load(tmp_path)) == {"a.jpg": BOX}


def test_a_copy_reads_its_own_labels_and_not_the_originals(tmp_path):
    files = {"train/images/a.jpg": None, "data.yaml": f"train: {tmp_path}/v1/train/images\n{NAMES}"}
    write_files(tmp_path / "v1", files | {"train/labels/a.txt": "1 .5 .5 .2 .2"})
    write_files(tmp_path / "v2", files | {"train/labels/a.txt": LINE})
    assert contents(load(tmp_path / "v2"), tmp_path) == {"v2/train/images/a.jpg": BOX}
    assert contents(load(tmp_path / "v2/train")) == {"a.jpg": BOX}, "names come from above"
    write_files(tmp_path / "project", {"mine.yaml": files["data.yaml"]})
    assert list(contents(load(tmp_path / "project/mine.yaml"), tmp_path)) == [
        "v1/train/images/a.jpg"
    ]


@pytest.mark.parametrize(
    "text",
    [
        "0\t0.375\t0.625\t0.5\t0.58333333 \r\n\r\n",
        "\ufeff0.0 3.75e-1 .625 0.5 0.58333333",
        "0 0,375 0,625 0,5 0,58333333",
        "0,0.375,0.625,0.5,0.58333333",
        "0, 0.375, 0.625, 0.5, 0.58333333",
        f"# a cat\ncat{LINE[1:]}",
        f"{LINE.strip()} 17",
        "0 0.125 0.33333333 0.625 0.33333333 0.4 0.91666667",
        LINE.encode("utf-16"),
    ],
)
def test_yolo_lines_as_they_are_typed(tmp_path, text):
    write_files(tmp_path, {"classes.txt": " cat \r\n\r\n", "a.jpg": None, "a.txt": text})
    assert contents(load(tmp_path)) == {"a.jpg": BOX}


def test_yaml_names_stay_as_written(tmp_path):
    files = {"data.yaml": "train: .\nnames: [no, 010, null, 1e3]", "a.jpg": None, "a.txt": LINE}
    split = load(write_files(tmp_path, files))
    assert (split.classes, split.class_ids) == (("no", "010", "null", "1e3"), (0, 1, 2, 3))


def test_a_yolo_polygon_is_a_mask(tmp_path):
    split = load(write_files(tmp_path, {"a.jpg": None, "a.txt": f"{LINE}3 0 0 .5 0 .5 1"}))
    assert (split.classes, split.class_ids) == (("0", "3"), (0, 3))
    assert split.objects.areas.round().tolist() == [1400, 1200]
    assert split.objects.masks[0] == -1
    stale = load(tmp_path)
    assert split.read_mask(split.objects.masks[1]) == [[0, 0, 40, 0, 40, 60]]
    (tmp_path / "a.txt").write_text(f"{LINE}3 0 0 .9 0 .5 1")
    with pytest.raises(UserError, match="changed while it was in use"):
        stale.read_mask(stale.objects.masks[1])


def test_voc_pixels_count_from_one(tmp_path):
    objects = [CAT, ("cat", 0, "7,5", 10.5, 17, 1), ("cat", 50, 55, 11, 21, 0)]
    objects = load(write_voc(tmp_path, {"train": {"a": objects, "b": []}})).objects
    assert objects.boxes.tolist() == [[10, 20, 50, 55], [0, 6.5, 10.5, 17], [10, 20, 50, 55]]
    assert objects.difficult.tolist() == [False, True, False]
    assert len(objects.of_image(1).boxes) == 0


def test_cvats_rotated_boxes_and_masks(tmp_path):
    attributes = {"attributes": {"occluded": False, "rotation": 270.0}}
    objects = [{"bbox": [20, 25, 40, 10], **attributes}, {"iscrowd": 1, "attributes": []}]
    split = load(write_coco(tmp_path / "coco", {"a.jpg": objects}))
    assert contents(split) == {"a.jpg": [("cat", 35, 10, 45, 50), *BOX]}
    assert not split.objects.crowd.any()
    angle = (
        "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    )
    xml = voc_xml([("cat", 20, 25, 60, 35, 0)]).replace("</object>", f"{angle}</object>")
    split = load(write_files(tmp_path / "voc", {"a.xml": xml, "a.jpg": None}))
    assert contents(split) == {"a.jpg": [("cat", 34, 9, 45, 50)]}


def test_voc_class_ids_are_the_same_in_every_split(tmp_path):
    write_voc(
        tmp_path, {"train": {"a": [CAT, ("owl", *CAT[1:])]}, "val": {"b": [("owl", *CAT[1:])]}}
    )
    assert [load(tmp_path, name).class_ids for name in ("train", "val")] == [(1, 2), (2,)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_coco_as_tools_write_it(tmp_path, encoding):
    loose = {
        "image_id": "0",
        "category_id": 1.0,
        "bbox": ["10", "20", 40, 35],
        "area": float("nan"),
    }
    dataset = coco({"a.jpg": [loose | {"iscrowd": None, "segmentation": None}]})
    dataset["images"][0] |= {"width": None, "height": None}
    write_files(
        tmp_path, {"result.json": json.dumps(dataset).encode(encoding), "images/a.jpg": None}
    )
    split = load(tmp_path)
    assert (contents(split), split.objects.areas.tolist()) == ({"a.jpg": BOX}, [1400])


def test_every_form_of_mask_gives_pycocotools_pixels_box_and_area(tmp_path):
    ring = [10.3, 20, 50, 21.7, 44, 55, 30, 31]
    rle = reference.frPyObjects([ring], 60, 80)[0]
    pixels = reference.decode(rle)
    changes = np.flatnonzero(np.diff(pixels.ravel("F"), prepend=0, append=2))
    forms = [
        [ring], ring, np.reshape(ring, (-1, 2)).tolist(), [[1, 2], ring, [1, 2, 3, 4]],
        {"size": [60, 80], "counts": rle["counts"].decode()},
        {"size": [60, 80], "counts": np.diff(changes, prepend=0).tolist()},
    ]  # fmt: skip
    split = load(write_coco(tmp_path, {"a.jpg": [{"bbox": [], "segmentation": f} for f in forms]}))
    x, y, width, height = reference.toBbox(rle)
    assert split.objects.boxes.tolist() == [[x, y, x + width, y + height]] * len(forms)
    assert split.objects.areas.tolist() == [pixels.sum()] * len(forms)
    for key in split.objects.masks:
        np.testing.assert_array_equal(
            masks.to_pixels(masks.to_rle(split.read_mask(key), (60, 80))), pixels
        )
