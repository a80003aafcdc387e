import json

import numpy as np
import pytest
from PIL import Image

import mrfpn_jax
from mrfpn_jax import UserError
from mrfpn_jax.commands.resolve import load_splits
from mrfpn_jax.config.validation import validated
from mrfpn_jax.data.catalog import Catalog
from mrfpn_jax.data.images import load_image
from tests.helpers import write_devkit, write_voc

CAT, DOG = ("cat", 11, 21, 50, 55, 0), ("dog", 1, 1, 80, 60, 0)


def splits_for(source, config="mrfpn_d0", **settings):
    config = mrfpn_jax.get_config(config)
    config.data.update(source=source, **settings)
    return load_splits(validated(config))


def write_coco(root, split, categories, annotations, image_id=0):
    (root / split).mkdir(parents=True)
    Image.new("RGB", (80, 60)).save(root / split / "a.jpg")
    dataset = {
        "images": [{"id": image_id, "file_name": "a.jpg", "width": 80, "height": 60}],
        "categories": [{"id": key, "name": name} for key, name in categories.items()],
        "annotations": [
            {"id": 0, "image_id": image_id, "bbox": [1, 2, 30, 40], **a} for a in annotations
        ],
    }
    (root / split / "_annotations.coco.json").write_text(json.dumps(dataset))


@pytest.mark.parametrize(
    ("name", "split", "images", "boxes", "classes"),
    [
        ("bccd", "train", 205, 2805, 3),
        ("bccd", "train+val", 292, 3943, 3),
        ("bccd", "test", 72, 945, 3),
        ("tiny_coco", "train2017", 50, 470, 80),
        ("tiny_coco", "val2017", 50, 382, 80),
    ],
)
def test_published_counts(data, name, split, images, boxes, classes):
    read = Catalog(str(data / name)).load(split)
    assert (len(read), len(read.objects.boxes), len(read.classes)) == (images, boxes, classes)


def test_voc_2007_has_its_published_objects_and_no_body_parts(data):
    train, test = splits_for(data / "voc2007_small", "mrfpn_d1_voc")
    assert (train.name, len(train), test.name, len(test)) == ("trainval", 5011, "test", 2000)
    assert (len(train.classes), int((~train.objects.difficult).sum())) == (20, 12608)
    assert test.voc_year == 2007


def test_voc_pixels_count_from_one(tmp_path):
    write_voc(tmp_path, {"train": {"a": [CAT, ("cat", 0, 7, 0.5, 7, 1)], "b": []}})
    objects = Catalog(str(tmp_path)).load("train").objects
    assert objects.boxes.tolist() == [[10, 20, 50, 55], [0, 6, 0.5, 7]]
    assert objects.difficult.tolist() == [False, True]
    assert len(objects.of_image(1).boxes) == 0


def test_the_papers_voc_run_trains_on_every_labelled_image(tmp_path):
    train, test = splits_for(write_devkit(tmp_path / "VOCdevkit"), "mrfpn_d1_voc")
    assert train.name == "VOC2007/trainval+VOC2012/trainval+VOC2007/test"
    assert (len(train), test.name, test.labelled) == (8, "VOC2012/test", False)
    assert (test.classes, test.sizes.tolist()) == (("cat", "dog"), [[60, 80]] * 2)


def test_07_plus_12_keeps_the_2007_test_images_out(tmp_path):
    write_devkit(tmp_path)
    train, test = splits_for(f"{tmp_path}/VOC2007+{tmp_path}/VOC2012", "mrfpn_d1_voc07")
    assert (len(train), test.name, test.labelled, test.voc_year) == (6, "VOC2007/test", True, 2007)
    assert not set(train.image_ids) & set(test.image_ids)


def test_voc_2012_alone_is_scored_on_val(tmp_path):
    train, evaluation = splits_for(write_devkit(tmp_path) / "VOC2012")
    assert (train.name, evaluation.name) == ("train", "val")


def test_joined_sources_match_classes_by_name_and_keep_ids_apart(tmp_path):
    write_voc(tmp_path / "one/set", {"train": {"a": [DOG]}})
    write_voc(tmp_path / "two/set", {"train": {"a": [CAT, DOG]}}, size=(70, 90))
    split = Catalog([str(tmp_path / "one/set"), str(tmp_path / "two/set")]).load("train")
    assert split.image_ids == ["set/train/a", "set-2/train/a"]
    assert [split.classes[label] for label in split.objects.labels] == ["dog", "cat", "dog"]
    assert [load_image(split, n).shape for n in (0, 1)] == [(60, 80, 3), (70, 90, 3)]


def test_splits_match_classes_by_name_and_keep_their_own_ids(tmp_path):
    write_coco(tmp_path, "train", {0: "cat", 7: "dog"}, [{"category_id": 0}])
    write_coco(tmp_path, "valid", {1: "owl", 2: " dog "}, [{"category_id": 2}, {"category_id": 1}])
    train, valid = splits_for(tmp_path)
    assert (train.classes, train.class_ids) == (("cat", "dog"), (0, 7))
    assert (valid.classes, valid.class_ids) == (("cat", "dog", "owl"), (None, 2, 1))
    assert valid.objects.labels.tolist() == [1, 2]
    assert valid.objects.boxes[0].tolist() == [1, 2, 31, 42]


def test_a_resized_image_is_refused_before_training(tmp_path):
    write_coco(tmp_path, "train", {1: "cat"}, [{"category_id": 1}])
    Image.new("RGB", (40, 30)).save(tmp_path / "train/a.jpg")
    with pytest.raises(UserError, match="is 40x30, but its labels are for 80x60"):
        Catalog(str(tmp_path)).load("train")


def test_a_folder_may_have_a_plus_in_its_name(tmp_path):
    write_voc(tmp_path / "cats+dogs é", {"train": {"a b": [CAT]}})
    assert Catalog(str(tmp_path / "cats+dogs é")).load("train").image_ids == ["a b"]


@pytest.mark.parametrize(
    ("folder", "eval_split", "train_split"),
    [("VOC2007", "val", "train"), (".", "VOC2007/test", "VOC2007/trainval+VOC2012/trainval")],
)
def test_the_default_training_split_avoids_the_one_to_score(
    tmp_path, folder, eval_split, train_split
):
    train, _ = splits_for(write_devkit(tmp_path) / folder, "mrfpn_d1_voc", eval_split=eval_split)
    assert train.name == train_split


def test_training_images_are_never_scored_in_silence(tmp_path, capsys):
    write_voc(tmp_path, {"train": {"a": [CAT], "b": [CAT]}, "val": {"b": [CAT]}})
    with pytest.raises(UserError, match=r"Set data\.train_split and data\.eval_split"):
        splits_for(tmp_path)
    with pytest.raises(UserError, match=r"Set data\.train_split"):
        splits_for(tmp_path, eval_split="val")
    splits_for(tmp_path, train_split="train", eval_split="val")
    assert "1 of the images in val are also in train" in capsys.readouterr().err
    with pytest.raises(UserError, match="count images twice"):
        splits_for(tmp_path, train_split="train+val")


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("JPEGImages/a.jpg", None, "lists images that are not in"),
        ("JPEGImages/a.jpg", "<html>", r"a\.jpg is not a readable image"),
        ("Annotations/a.xml", None, "lists images with no labels"),
        ("Annotations/a.xml", "<annotation>", r"a\.xml is not well-formed"),
        ("Annotations/a.xml", "<annotation><object><name>x</name></object></annotation>", "xmin"),
        ("ImageSets/Main/train.txt", "", "has no images"),
    ],
)
def test_a_broken_voc_folder_names_the_file(tmp_path, file, contents, message):
    write_voc(tmp_path, {"train": {"a": [CAT], "b": [CAT]}})
    (tmp_path / file).unlink()
    if contents is not None:
        (tmp_path / file).write_text(contents)
    with pytest.raises(UserError, match=message):
        Catalog(str(tmp_path)).load("train")


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        ({"category_id": 5}, "category_id 5"),
        ({"category_id": 1, "image_id": 9}, "image_id 9"),
        ({"category_id": 1, "bbox": [1, 2, float("nan"), 4]}, "not four numbers"),
        ({"category_id": 1, "bbox": [1, None, "n/a", 4]}, "not four numbers"),
        ({}, "lacks 'category_id'"),
    ],
)
def test_a_broken_coco_file_names_the_fault(tmp_path, annotation, message):
    write_coco(tmp_path, "train", {1: "cat"}, [annotation])
    with pytest.raises(UserError, match=message):
        Catalog(str(tmp_path)).load("train")


@pytest.mark.parametrize(
    ("labelled_size", "white_corner"), [((80, 60), (0, -1)), ((60, 80), (0, 0))]
)
def test_exif_rotation_follows_the_labelled_size(tmp_path, labelled_size, white_corner):
    write_voc(tmp_path, {"train": {"a": [CAT]}}, size=labelled_size)
    stored, exif = np.zeros((60, 80, 3), np.uint8), Image.Exif()
    stored[:16, :16], exif[0x0112] = 255, 6  # viewers turn it clockwise
    Image.fromarray(stored).save(tmp_path / "JPEGImages/a.jpg", exif=exif)
    image = load_image(Catalog(str(tmp_path)).load("train"), 0)
    assert image.shape[:2] == labelled_size
    assert image[white_corner].min() > 200
