"""What the audit repairs, notes and refuses in one split."""

import os
import struct
import time
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from mrfpn_jax import UserError
from mrfpn_jax.data import cache, limits, probes
from mrfpn_jax.data.augment import Augmentation
from mrfpn_jax.data.canvases import canvases
from mrfpn_jax.data.catalog import Catalog
from mrfpn_jax.data.loader import TrainingImages
from mrfpn_jax.data.plan import Draw
from mrfpn_jax.data.sources import coco_index
from tests.datasets import (
    CAT,
    coco,
    contents,
    data_for,
    found,
    load,
    voc_xml,
    write_coco,
    write_files,
    write_picture,
    write_voc,
)


def test_boxes_are_repaired_and_listed(tmp_path):
    boxes = {
        "good": [10, 20, 40, 35], "rounded": [10, 20, 70.2, 35], "thin": [10, 20, 0.5, 35],
        "inverted": [50, 55, -40, -35], "over": [-5, 20, 40, 50],
        "flat": [10, 20, 40, 0], "point": [10, 20, 1, 1], "outside": [90, 20, 40, 35],
    }  # fmt: skip
    split = load(
        write_coco(tmp_path, {f"{name}.jpg": [{"bbox": box}] for name, box in boxes.items()})
    )
    assert {name[:-4]: [o[1:] for o in own] for name, own in contents(split).items()} == {
        "good": [(10, 20, 50, 55)], "rounded": [(10, 20, 80, 55)], "thin": [(10, 20, 10.5, 55)],
        "inverted": [(10, 20, 50, 55)], "over": [(0, 20, 35, 60)],
        "flat": [], "point": [], "outside": [],
    }  # fmt: skip
    assert found(split, "empty_box") == ["flat.jpg", "outside.jpg", "point.jpg"]
    assert found(split, "inverted_box") == ["inverted.jpg"]
    assert found(split, "box_over_border") == ["over.jpg"]
    assert split.objects.areas[-2:].tolist() == [1400, 1400]


def test_voc_boxes_that_hold_a_width_are_refused(tmp_path):
    objects = [("cat", 41, 31, 20, 10, 0)] * 4 + [("cat", 2, 2, 20, 10, 0)]
    with pytest.raises(UserError, match="look like a width and height"):
        load(write_voc(tmp_path, {"train": {"a": objects}}))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "tif", "heic"])
def test_stray_lost_images_are_left_out(tmp_path, suffix):
    write_coco(tmp_path, {f"{n}.{suffix}": [{}] for n in range(6)})
    file = tmp_path / f"0.{suffix}"
    file.write_bytes(file.read_bytes()[:-150])
    (tmp_path / f"1.{suffix}").write_text("<html>Not found</html>")
    (tmp_path / f"2.{suffix}").unlink()
    split = load(tmp_path)
    assert (split.image_ids, split.left_out) == ([3, 4, 5], (0, 1, 2))
    assert split.objects.image.tolist() == [0, 1, 2]
    assert found(split, "unreadable_image") == [f"0.{suffix}", f"1.{suffix}"]
    assert found(split, "missing_image") == [f"2.{suffix}"]
    (tmp_path / f"3.{suffix}").write_bytes(b"")
    with pytest.raises(UserError, match=r"\(4\): too many images are missing or unreadable"):
        load(tmp_path)


def test_a_whole_jpeg_with_an_odd_end_is_kept(tmp_path):
    write_coco(tmp_path, {"cut.jpg": [{}], "video.jpg": [{}]})
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-2])
    (tmp_path / "video.jpg").write_bytes((tmp_path / "video.jpg").read_bytes() + b"mp4" * 9999)
    assert len(load(tmp_path)) == 2


def test_a_resized_image_is_refused(tmp_path):
    write_coco(tmp_path, {"a.jpg": [{}]})
    write_picture(tmp_path / "a.jpg", (30, 40))
    with pytest.raises(UserError, match=r"a\.jpg \(40x30, labelled as 80x60\)"):
        load(tmp_path)


def test_images_without_labels_and_labels_without_images(tmp_path):
    pictures = {f"{name}.jpg": None for name in ("a", "b", "empty", "alone")}
    voc = {f"{n}.xml": voc_xml([CAT]) for n in ("a", "b", "orphan")} | {"empty.xml": voc_xml([])}
    yolo = {f"{n}.txt": "0 .5 .5 .4 .4" for n in ("a", "b", "orphan")} | {"empty.txt": ""}
    data = data_for(write_files(tmp_path / "voc", pictures | voc))
    assert len(data.train) + len(data.eval) == 3
    assert (found(data, "unlabelled_image"), found(data, "missing_image")) == (
        ["alone.jpg"],
        ["orphan"],
    )
    data = data_for(write_files(tmp_path / "yolo", pictures | yolo))
    assert len(data.train) + len(data.eval) == 4
    assert (found(data, "background_image"), found(data, "missing_image")) == (
        ["alone.jpg"],
        ["orphan"],
    )
    with pytest.raises(UserError, match="too many images have no label file"):
        data_for(write_files(tmp_path / "yolo", {f"new{n}.jpg": None for n in range(5)}))


@pytest.mark.parametrize(
    ("crowds", "left", "kind"), [(10, 0, "all_crowd"), (9, 0, "all_crowd"), (3, 3, "many_crowds")]
)
def test_nearly_all_crowds_are_single_objects(tmp_path, crowds, left, kind):
    split = load(write_coco(tmp_path, {"a.jpg": [{"iscrowd": int(n < crowds)} for n in range(10)]}))
    assert (split.objects.crowd.sum(), [f.kind for f in split.findings]) == (left, [kind])


def test_spellings_of_a_class_are_merged_but_letters_keep_their_case(tmp_path):
    names = dict(enumerate(["Stop Sign", "stop sign", "stop_sign ", "K", "k", "T-1", "T1"]))
    split = load(write_coco(tmp_path, {"a.jpg": [{"category_id": n} for n in (*names, 1)]}, names))
    assert (split.classes, split.class_ids) == (
        ("stop sign", "K", "k", "T-1", "T1"),
        (1, 3, 4, 5, 6),
    )
    assert split.class_counts().tolist() == [4, 1, 1, 1, 1]
    assert (found(split, "similar_classes"), found(split, "case_kept")) == (["stop sign"], ["K, k"])


def test_only_an_unused_parent_loses_its_output(tmp_path):
    dataset = coco({"a.jpg": [{"category_id": 5}]}, {0: "pets", 1: "person", 5: "cat", 10: "dog"})
    for category, parent in zip(
        dataset["categories"], ("none", "person", "pets", "pets"), strict=True
    ):
        category["supercategory"] = parent
    split = load(write_files(tmp_path, {"a.json": dataset, "a.jpg": None}))
    assert (split.classes, split.class_ids) == (("person", "cat", "dog"), (1, 5, 10))
    assert split.objects.labels.tolist() == [1]


def write_photos(root, photos, **more):
    """`photos` maps a name to (orientation, frame of the size, frame of the labels)."""
    stored = np.zeros((64, 128, 3), np.uint8)
    stored[8:24, 96:120] = 255
    dataset = coco({name: [{}] for name in photos}, **more)
    for n, (name, (orientation, size_frame, label_frame)) in enumerate(photos.items()):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(stored).save(root / name, exif=exif, quality=95)
        frames = {
            "stored": Image.fromarray(stored),
            "upright": ImageOps.exif_transpose(Image.open(root / name)),
        }
        x0, y0, x1, y1 = frames[label_frame].convert("L").point(lambda v: 255 * (v > 127)).getbbox()
        dataset["images"][n] |= {
            "width": frames[size_frame].width,
            "height": frames[size_frame].height,
        }
        outline = [[x0, y0, x1, y0, x1, y1, x0, y1]]
        dataset["annotations"][n] |= {"bbox": [x0, y0, x1 - x0, y1 - y0], "segmentation": outline}
    return dataset


def assert_upright_with_labels_on_the_object(split):
    images = TrainingImages(split, (128, 128), Augmentation((1, 1), flip=False))
    for n, file in enumerate(split.files):
        shown = np.array(ImageOps.exif_transpose(Image.open(file)))[..., 0] > 127
        augmented = images.augmented(draw := Draw(n, (0, 0), *canvases((128, 128))))
        bright = augmented.image[..., 0] > 127
        np.testing.assert_array_equal(bright[: shown.shape[0], : shown.shape[1]], shown)
        np.testing.assert_array_equal(images.mask(draw, augmented, 0), bright)
        np.testing.assert_allclose(augmented.objects.boxes[0], Image.fromarray(bright).getbbox())


@pytest.mark.parametrize(
    ("size_frame", "label_frame", "kind"),
    [
        ("upright", "upright", "rotated_image"),
        ("stored", "stored", "labelled_as_stored"),
        ("stored", "upright", "size_as_stored"),
    ],
)
def test_the_model_sees_every_photo_upright(tmp_path, size_frame, label_frame, kind):
    dataset = write_photos(
        tmp_path, {f"{n}.jpg": (n, size_frame, label_frame) for n in range(1, 9)}
    )
    split = load(write_files(tmp_path, {"a.json": dataset}))
    assert "6.jpg" in found(split, kind)
    assert_upright_with_labels_on_the_object(split)


def test_label_studios_sizes_and_polygons_for_a_rotated_photo(tmp_path):
    dataset = write_photos(
        tmp_path, {"a.jpg": (8, "stored", "upright")}, info={"contributor": "Label Studio"}
    )
    # It multiplies percentages of the upright photo by the stored size.
    (annotation,) = dataset["annotations"]
    annotation["bbox"] = (np.array(annotation["bbox"]) * (2, 0.5, 2, 0.5)).tolist()
    annotation["segmentation"] = (
        np.array(annotation["segmentation"]) * np.tile((2, 0.5), 4)
    ).tolist()
    assert_upright_with_labels_on_the_object(load(write_files(tmp_path, {"result.json": dataset})))


def test_a_rotation_that_cannot_be_told_is_refused(tmp_path):
    photos = {"a.jpg": (6, "stored", "stored"), "b.jpg": (6, "upright", "upright")}
    assert_upright_with_labels_on_the_object(
        load(write_files(tmp_path, {"a.json": write_photos(tmp_path, photos)}))
    )
    dataset = write_photos(tmp_path, photos | {"c.jpg": (3, "stored", "stored")})
    with pytest.raises(UserError, match=r"which way up.*c\.jpg"):
        load(write_files(tmp_path, {"a.json": dataset}))


def test_yolo_fractions_are_of_the_upright_photo(tmp_path):
    write_picture(tmp_path / "a.jpg", (60, 80), orientation=6)
    split = load(write_files(tmp_path, {"a.txt": "0 .25 .5 .5 1"}))
    assert (split.sizes.tolist(), split.objects.boxes.tolist()) == ([[80, 60]], [[0, 0, 30, 80]])


def test_the_limits_on_objects_and_pixels(tmp_path):
    most = limits.OBJECTS_IN_AN_IMAGE
    assert len(load(write_coco(tmp_path, {"a.png": [{}] * most})).objects.boxes) == most
    with pytest.raises(UserError, match="over 10,000 objects"):
        load(write_coco(tmp_path, {"a.png": [{}] * (most + 1)}))
    png = (write_coco(tmp_path, {"a.png": [{}]}) / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + png[24:29]
    (tmp_path / "a.png").write_bytes(
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    )
    with pytest.raises(UserError, match="over 250,000,000 pixels"):
        load(tmp_path)


def replace_unseen(file, old, new):
    """An edit that keeps the file's size and date."""
    status = file.stat()
    with file.open("r+b") as opened:
        opened.write(file.read_bytes().replace(old, new))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_second_start_reads_nothing_again(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_NS", -(10**9))
    first = load(write_coco(tmp_path, {"a.jpg": [{"segmentation": [[1, 1, 9, 1, 9, 9]]}]}))
    mask = first.read_mask(0)
    monkeypatch.setattr(coco_index, "_parse", None)
    monkeypatch.setattr(probes, "read_header", None)
    second = load(tmp_path)
    assert (second.fingerprint(), second.read_mask(0)) == (first.fingerprint(), mask)


@pytest.mark.parametrize("is_settled", [False, True])
@pytest.mark.parametrize(
    ("name", "text", "old", "new"),
    [
        ("a.json", coco({"a.jpg": [{}]}), b"[10,", b"[20,"),
        ("a.xml", voc_xml([CAT]), b">11<", b">21<"),
        ("a.txt", "0 .375 .5 .5 .5", b".375", b".500"),
    ],
    ids=["coco", "voc", "yolo"],
)
def test_a_changed_file_is_read_again(tmp_path, monkeypatch, name, text, old, new, is_settled):
    write_files(tmp_path, {"a.jpg": None, name: text})
    if is_settled:
        monkeypatch.setattr(cache, "_SETTLED_NS", 20_000_000)
        time.sleep(0.03)
    assert load(tmp_path).objects.boxes[0, 0] == 10
    replace_unseen(tmp_path / name, old, new)
    assert load(tmp_path).objects.boxes[0, 0] == 20
    replace_unseen(tmp_path / "a.jpg", b"\xff\xd8", b"\0\0")
    assert found(
        Catalog(str(tmp_path)).audited(name[0] if "json" in name else "all"), "many_images_lost"
    )


def test_a_damaged_or_unwritable_cache_costs_only_time(tmp_path, monkeypatch):
    root = write_coco(tmp_path / "data", {"a.jpg": [{}]})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    expected = load(root).fingerprint()
    for entry in (tmp_path / "cache/mrfpn_jax/data").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert load(root).fingerprint() == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(root / "a.jpg"))
    assert load(root).fingerprint() == expected
