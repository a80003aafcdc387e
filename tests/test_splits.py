"""Which images are trained on and which are scored, and how classes are matched between them."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from mrfpn_jax import UserError
from mrfpn_jax.data import partition
from mrfpn_jax.data.catalog import Catalog
from mrfpn_jax.data.images import load_image
from tests.datasets import (
    CAT,
    DOG,
    contents,
    data_for,
    found,
    load,
    scene,
    voc_xml,
    write_coco,
    write_devkit,
    write_files,
    write_picture,
    write_voc,
)


def flat_voc(root, names):
    return write_files(
        root,
        {
            f"{n}{end}": text
            for n in names
            for end, text in ((".jpg", None), (".xml", voc_xml([CAT])))
        },
    )


def test_the_papers_voc_run_trains_on_every_labelled_image(tmp_path):
    train, test, *_ = data_for(write_devkit(tmp_path / "VOCdevkit"), "mrfpn_d1_voc")
    assert train.name == "VOC2007/trainval+VOC2012/trainval+VOC2007/test"
    assert (len(train), test.name, test.labelled) == (8, "VOC2012/test", False)
    assert test.class_ids == (1, 2)
    assert (test.classes, test.sizes.tolist()) == (("cat", "dog"), [[60, 80]] * 2)


def test_07_plus_12_keeps_the_2007_test_images_out(tmp_path):
    write_devkit(tmp_path)
    train, test, *_ = data_for(f"{tmp_path}/VOC2007+{tmp_path}/VOC2012", "mrfpn_d1_voc07")
    assert (len(train), test.name, test.labelled, test.voc_year) == (6, "VOC2007/test", True, 2007)
    assert not set(train.image_ids) & set(test.image_ids)


def test_voc_2012_alone_is_scored_on_val(tmp_path):
    data = data_for(write_devkit(tmp_path) / "VOC2012")
    assert (data.train.name, data.eval.name) == ("train", "val")


@pytest.mark.parametrize(
    ("folder", "eval_split", "train_split"),
    [("VOC2007", "val", "train"), (".", "VOC2007/test", "VOC2007/trainval+VOC2012/trainval")],
)
def test_the_default_training_split_avoids_the_one_to_score(
    tmp_path, folder, eval_split, train_split
):
    data = data_for(write_devkit(tmp_path) / folder, "mrfpn_d1_voc", eval_split=eval_split)
    assert data.train.name == train_split


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val"),
        ("Train", "Validation", "Test"),
        ("training", "valid"),
        ("train2017", "val2017", "test2017"),
        ("train", "test"),
    ],
)
def test_splits_under_their_usual_names(tmp_path, names):
    data = data_for(flat_voc(tmp_path, [f"{name}/1" for name in names]))
    assert (data.train.name, data.eval.name) == names[:2]
    assert (len(data.train), len(data.eval)) == (1, 1)


def test_numbered_parts_are_joined_and_an_idle_split_is_named(tmp_path):
    data = data_for(flat_voc(tmp_path, ["train1/a", "train2/b", "val/c", "extra/d"]))
    assert (data.train.image_ids, found(data, "source")) == (["a", "b"], ["all"])


def test_a_split_without_its_images_is_not_scored_on_their_namesakes(tmp_path):
    write_files(
        tmp_path,
        {
            "images/train/1.jpg": None,
            "labels/train/1.xml": voc_xml([CAT]),
            "labels/val/1.xml": voc_xml([DOG]),
        },
    )
    with pytest.raises(UserError, match="seems to lack its own images"):
        data_for(tmp_path)


def test_training_on_val_too_moves_the_evaluation(tmp_path):
    flat_voc(tmp_path, ["train/a", "train/b", "val/c"])
    assert data_for(tmp_path, train_split="train+val").eval.name == "holdout"
    data = data_for(flat_voc(tmp_path, ["test/d"]), train_split="train+val")
    assert (data.train.image_ids, data.eval.image_ids) == (["a", "b", "c"], ["d"])


def test_splits_without_usual_names_are_listed(tmp_path):
    write_voc(tmp_path, {"monday": {"a": [CAT]}, "tuesday": {"b": [CAT]}})
    with pytest.raises(UserError, match=r"Set data\.train_split.*monday, tuesday"):
        data_for(tmp_path)


def test_joined_sources_match_classes_by_name_and_keep_ids_and_masks_apart(tmp_path):
    triangle = [[10, 20, 50, 20, 50, 55]]
    write_voc(tmp_path / "one/set", {"train": {"0": [DOG]}})
    objects = [{"segmentation": triangle}, {"category_id": 2}]
    write_coco(tmp_path / "two/set/train", {"a.jpg": objects}, {1: "cat", 2: "Dog"}, size=(70, 90))
    split = Catalog([str(tmp_path / "one/set"), str(tmp_path / "two/set")]).load("train")
    assert split.image_ids == ["set/train/0", "set-2/train/0"]
    assert [split.classes[label] for label in split.objects.labels] == ["dog", "cat", "dog"]
    assert [load_image(split, n).shape for n in (0, 1)] == [(60, 80, 3), (70, 90, 3)]
    assert split.read_mask(split.objects.masks[1]) == triangle


def test_splits_match_classes_by_name_and_keep_their_own_ids(tmp_path):
    write_coco(tmp_path / "train", {"a.jpg": [{}]}, {0: "cat", 7: "dog"})
    write_coco(tmp_path / "valid", {"a.jpg": [{"category_id": 2}, {}]}, {1: "owl", 2: " Dog "})
    train, valid, *_ = data = data_for(tmp_path)
    assert (train.classes, train.class_ids) == (("cat", "dog"), (0, 7))
    assert (valid.classes, valid.class_ids) == (("cat", "dog", "owl"), (None, 2, 1))
    assert valid.objects.labels.tolist() == [1, 2]
    assert found(data, "class_not_trained") == ["dog", "owl"]
    assert found(data, "class_not_evaluated") == ["cat"]
    assert found(data, "similar_classes") == ["Dog"]


def test_a_folder_may_have_a_plus_in_its_name(tmp_path):
    write_voc(tmp_path / "cats+dogs é", {"train": {"a b": [CAT]}})
    assert load(tmp_path / "cats+dogs é").image_ids == ["a b"]
    other = write_voc(tmp_path / "more", {"train": {"c": [CAT]}, "val": {"d": [CAT]}})
    assert data_for((tmp_path / "cats+dogs é", other)).train.image_ids == ["a b", "c"]


def test_training_images_are_never_scored_in_silence(tmp_path):
    write_voc(tmp_path, {"train": {n: [CAT] for n in "abc"}, "val": {"c": [CAT], "d": [CAT]}})
    for settings in ({}, {"eval_split": "val"}):
        data = data_for(tmp_path, **settings)
        assert (data.train.image_ids, data.eval.image_ids) == (["a", "b"], ["c", "d"])
        assert found(data, "leaked_image") == ["c.jpg"]
    named = data_for(tmp_path, train_split="train", eval_split="val")
    assert (len(named.train), found(named, "evaluated_on_training")) == (3, ["c.jpg"])
    with pytest.raises(UserError, match="holds most of the pictures in train"):
        data_for(tmp_path, eval_split="train")
    with pytest.raises(UserError, match="count images twice"):
        data_for(tmp_path, train_split="train+val")


@pytest.mark.parametrize("is_small", [True, False])
def test_copies_of_evaluation_pictures_leave_training(tmp_path, monkeypatch, is_small):
    monkeypatch.setattr(partition, "_QUICK_PIXELS", 10**9 * is_small)
    size, half = (300, 400), (150, 200)
    box, halved = ("cat", 101, 61, 300, 200, 0), ("cat", 51, 31, 150, 100, 0)
    cases = {  # the scene, its size and its labels
        "val/a": ("a", size, box), "val/b": ("b", size, box), "val/c": ("c", size, box),
        "train/same_file": ("a", size, CAT),
        "train/resized": ("b", half, halved),
        "train/labelled_twice": ("c", size, ("cat", 106, 66, 305, 205, 0)),
        "train/same_scene_other_object": ("b", half, ("dog", *halved[1:])),
        **{f"train/other{n}": (f"other{n}", size, box) for n in range(4)},
    }  # fmt: skip
    for name, (seed, own_size, labels) in cases.items():
        write_picture(tmp_path / f"{name}.{'png' if 'twice' in name else 'jpg'}", own_size, seed)
        write_files(tmp_path, {f"{name}.xml": voc_xml([labels], own_size)})
    data = data_for(tmp_path)
    twice = ["labelled_twice.png"] * is_small
    assert found(data, "leaked_image") == [*twice, "resized.jpg", "same_file.jpg"]
    assert (len(data.train), len(data.eval)) == (6 - is_small, 3)
    assert found(data, "near_duplicate") == ["b.jpg"] * is_small


@pytest.mark.parametrize("val", ["val: images/train", "val: images/gone", "test: images/test", ""])
def test_without_a_usable_evaluation_split_images_are_held_out(tmp_path, val):
    files = {f"images/train/{n}.jpg": None for n in range(10)} | {"images/test/x.jpg": None}
    files |= {f"labels/train/{n}.txt": "0 .5 .5 .4 .4" for n in range(10)}
    write_files(tmp_path, files | {"data.yaml": f"train: images/train\n{val}\nnames: [cat]"})
    data = data_for(tmp_path)
    assert (data.train.name, data.eval.name) == ("train", "holdout")
    assert sorted([*data.train.image_ids, *data.eval.image_ids]) == list("0123456789")
    assert found(data, "held_out") == sorted(contents(data.eval)) != []


def test_the_hold_out_stays_when_images_are_added_or_moved(tmp_path):
    before = data_for(flat_voc(tmp_path / "a", range(100)))
    assert 12 <= len(before.eval) <= 28
    moved = shutil.move(tmp_path / "a", tmp_path / "b")
    after = data_for(flat_voc(tmp_path / "b", range(100, 150)))
    assert set(after.eval.image_ids) & set(map(str, range(100))) == set(before.eval.image_ids)
    assert 60 <= len(data_for(moved, holdout=0.5).eval) <= 90


def test_like_pictures_are_held_out_together(tmp_path):
    for group in range(20):
        picture = scene(group, (240, 320))
        forms = {
            "copy": picture,
            "again": picture,
            "next_frame": picture.crop((4, 2, 320, 240)).resize((320, 240)),
            "darker": picture.point(lambda value: 0.7 * value),
            "mirrored": ImageOps.mirror(picture),
        }
        names = {f"{form}-{group}": image for form, image in forms.items()}
        # Roboflow's augmented copies need not look alike.
        names |= {
            f"{group}_jpg.rf.a-{group}": picture,
            f"{group}_jpg.rf.b-{group}": picture.transpose(Image.ROTATE_180),
        }
        for name, image in names.items():
            image.save(tmp_path / f"{name}.jpg")
            (tmp_path / f"{name}.txt").write_text("0 .5 .5 .4 .4")
    train, held = ({key.split("-")[1] for key in s.image_ids} for s in data_for(tmp_path)[:2])
    assert len(held) >= 2
    assert not train & held


def test_pictures_from_a_fixed_camera_are_still_divided(tmp_path):
    for n in range(30):
        pixels = np.array(scene("board", (240, 320)))
        pixels[20 + n // 6 * 40 :, 20 + n % 6 * 45 :][:20, :20] = 255
        Image.fromarray(pixels).save(tmp_path / f"{n}.png")
        (tmp_path / f"{n}.txt").write_text("0 .5 .5 .4 .4")
    data = data_for(tmp_path)
    assert 3 <= len(data.eval) <= 12
    assert any("so alike" in finding.detail for finding in data.findings)


@pytest.mark.parametrize("count", [2, 3, 5, 8])
def test_a_tiny_data_set_has_objects_on_both_sides(tmp_path, count):
    flat_voc(tmp_path, range(count))
    write_files(tmp_path, {f"{n}.xml": voc_xml([]) for n in range(2, count)})
    data = data_for(tmp_path)
    assert len(data.train.objects.boxes) == len(data.eval.objects.boxes) == 1


def test_one_picture_cannot_be_divided(tmp_path):
    with pytest.raises(UserError, match="only one distinct picture"):
        data_for(flat_voc(tmp_path, "a"))
    assert len(data_for(tmp_path, train_split="all", eval_split="all").eval) == 1
