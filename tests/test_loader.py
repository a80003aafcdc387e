from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as reference

from mrfpn_jax import UserError, mask_patches
from mrfpn_jax.data import reduced
from mrfpn_jax.data.augment import Augmentation, place_image
from mrfpn_jax.data.canvases import canvases
from mrfpn_jax.data.images import load_image
from mrfpn_jax.data.loader import TrainingImages, batches, evaluation_examples
from mrfpn_jax.data.plan import Draw, Plan
from mrfpn_jax.data.sources import shapes
from tests.datasets import coco, load, write_files, write_picture

JITTER = Augmentation((0.3, 2.0))


@pytest.fixture(scope="module")
def split():
    return shapes.source().splits["val"]()


def extent(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def plan(images, seed):
    return Plan(np.full((images, 2), 128), (128, 128), 8, seed, steps=32).draws()


def examples_of(split, augmentation=JITTER):
    return TrainingImages(split, (128, 128), augmentation).examples(plan(len(split), 0), 8)


@pytest.mark.parametrize("seed", range(30))
def test_boxes_and_masks_still_cover_their_objects(tmp_path, seed):
    """One object in each colour channel, so that its pixels can be told wherever they land."""
    random = np.random.default_rng(seed)
    height, width = random.integers(*((1500, 2200) if seed % 10 == 0 else (100, 700)), 2).tolist()
    if height == width:
        width += 1
    planes, annotations = [], []
    for channel in range(3):
        angles = np.arange(7) * 2 * np.pi / 7 + random.uniform(0, 1)
        reach = random.uniform(0.12, 0.25, (7, 1)) * np.stack([np.cos(angles), np.sin(angles)], 1)
        ring = ((random.uniform(0.25, 0.75, 2) + reach) * (width, height)).ravel().tolist()
        (rle,) = reference.frPyObjects([ring], height, width)
        planes.append(reference.decode(rle))
        mask = [ring] if channel else {**rle, "counts": rle["counts"].decode()}
        annotations.append(
            {"category_id": channel, "bbox": reference.toBbox(rle).tolist(), "segmentation": mask}
        )
    exif = Image.Exif()
    exif[0x0112] = (1, 1, 5, 6, 7, 8)[seed % 6]  # labelled as stored, so the labels must turn
    Image.fromarray(255 * np.stack(planes, 2)).save(
        tmp_path / "a.jpg", exif=exif, quality=98, subsampling=0
    )
    labels = coco({"a.jpg": annotations}, dict(enumerate("rgb")), (height, width))
    images = TrainingImages(load(write_files(tmp_path, {"a.json": labels})), (128, 160), JITTER)

    def grown(mask):
        return cv2.dilate(mask.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0

    for place in range(6):
        augmented = images.augmented(draw := Draw(0, (seed, place), *canvases((128, 160))))
        assert (augmented.objects.boxes[:, 2:] <= augmented.size[::-1]).all()
        for channel in range(3):
            bright = augmented.image[..., channel] > 127
            if channel not in augmented.objects.labels:
                assert not bright.any()
                continue
            row = augmented.objects.labels.tolist().index(channel)
            mask, box = images.mask(draw, augmented, row), augmented.objects.boxes[row]
            # But for slivers at a corner, each lies within a pixel of the other.
            assert (bright & ~grown(mask)).sum() + (mask & ~grown(bright)).sum() <= 2
            (patch,) = images.patches(draw, augmented, augmented.objects.boxes)[[row]]
            (left, top), pixel = mask_patches.frames(box)
            to_canvas = np.float32([[pixel[0], 0, left], [0, pixel[1], top]])
            to_canvas[:, 2] += (pixel - 1) / 2
            unpacked = cv2.warpAffine(255 * np.unpackbits(patch, 1), to_canvas, (160, 128)) > 127
            unpacked[augmented.size[0] :] = unpacked[:, augmented.size[1] :] = False
            assert (unpacked & ~grown(mask)).sum() + (mask & ~grown(unpacked)).sum() <= 2
            if bright.any():
                margins = (np.array(extent(bright)) - box) * (1, 1, -1, -1)
                assert (margins >= -1).all()
                if augmented.placement.size == tuple(augmented.size):  # nothing was cropped
                    assert (margins <= 3).all()


def test_shapes_fill_their_boxes(split):
    for position in range(20):
        bright = load_image(split, position).min(2) >= 120
        for x0, y0, x1, y1 in split.objects.of_image(position).boxes.astype(int):
            assert extent(bright[y0:y1, x0:x1]) == [0, 0, x1 - x0, y1 - y0]


def test_each_epoch_holds_every_image_once_in_a_new_order():
    first, second = ([plan(50, seed=3)[n].image for n in range(s, s + 50)] for s in (0, 50))
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert first != [plan(50, seed=4)[n].image for n in range(50)]


def test_batches_depend_on_neither_the_start_nor_the_threads(split):
    examples = examples_of(split)
    with batches(examples[:160], 8, lambda batch: batch, threads=1) as stream:
        whole = list(stream)
    with batches(examples[120:160], 8, lambda batch: batch, threads=4) as stream:
        np.testing.assert_equal(list(stream), whole[15:])


def test_crowds_are_not_trained_on(split):
    crowds = split.objects._replace(crowd=np.ones_like(split.objects.crowd))
    examples = examples_of(replace(split, objects=crowds))
    assert not any(examples[n].valid.any() for n in range(20))


def test_unreadable_images_are_masked_up_to_a_quota(split, capsys):
    def broken(positions):
        return replace(split, read_record=lambda n: b"gone" if n in positions else split.read(n))

    draws, whole, damaged = plan(128, 0), examples_of(split), examples_of(broken(range(5)))
    for place in range(256):
        if draws[place].image < 5:
            assert not damaged[place].sizes.any()
            assert not damaged[place].valid.any()
        else:
            np.testing.assert_equal(damaged[place], whole[place])
    assert capsys.readouterr().err.count("Skipping shapes/") == 5
    with pytest.raises(UserError, match="over 5 images of val cannot be read"):
        list(examples_of(broken(range(6)))[:128])


def test_a_large_photo_is_decoded_once_and_looks_the_same_either_way(tmp_path, monkeypatch):
    write_picture(tmp_path / "a.jpg", (1500, 2000))
    split, draw = load(write_files(tmp_path, {"a.txt": "0 .5 .5 .4 .4"})), plan(1, 0)[0]
    ready = TrainingImages(split, (128, 128), JITTER)
    ready.photos.prepare([0])
    monkeypatch.setattr(reduced, "_SHARE_OF_MEMORY", 0)
    unkept = TrainingImages(split, (128, 128), JITTER).augmented(draw)
    direct, _ = place_image(np.array(Image.open(tmp_path / "a.jpg")), unkept.placement, (128, 128))
    (tmp_path / "a.jpg").unlink()
    np.testing.assert_array_equal(ready.augmented(draw).image, unkept.image)
    assert np.abs(direct.astype(int) - unkept.image).mean() < 1.5


def test_evaluation_pads_the_last_batch(split):
    examples = evaluation_examples(split, (128, 128), batch_size=50)
    assert len(examples) == 150
    np.testing.assert_array_equal(examples[127][0], load_image(split, 127))
    assert not examples[128][0].any()
