from dataclasses import replace

import numpy as np
import pytest

from mrfpn_jax.data.augment import Augmentation, place_boxes, place_image
from mrfpn_jax.data.images import load_image
from mrfpn_jax.data.loader import batches, evaluation_examples, plan, training_examples
from mrfpn_jax.data.sources import shapes

JITTER = Augmentation((0.3, 2.0))


@pytest.fixture(scope="module")
def split():
    return shapes.source().splits["val"]()


def extent(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("seed", range(60))
def test_a_box_follows_its_pixels(seed):
    random, canvas = np.random.default_rng(seed), (128, 160)
    height, width = random.integers(200, 700, 2)
    x, y = random.integers(0, (width - 100, height - 100))
    image = np.zeros((height, width, 3), np.uint8)
    image[y : y + 100, x : x + 90] = 255
    placement = JITTER.draw(image.shape, canvas, random)
    placed, size = place_image(image, placement, canvas)
    (box,), (visible,) = place_boxes(
        np.array([[x, y, x + 90, y + 100]]), image.shape, placement, canvas
    )
    assert placed.shape == (*canvas, 3)
    assert (box[2:] <= size[::-1]).all()
    if (bright := placed[..., 0] > 127).any():
        assert visible
        np.testing.assert_allclose(extent(bright), box, atol=1)
    else:
        assert min(box[2:] - box[:2]) < 1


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
    examples = training_examples(split, (128, 128), JITTER, 8, seed=0)
    with batches(examples[:160], 8, lambda batch: batch, threads=1) as stream:
        whole = list(stream)
    with batches(examples[120:160], 8, lambda batch: batch, threads=4) as stream:
        np.testing.assert_equal(list(stream), whole[15:])


def test_crowds_and_empty_boxes_are_not_trained_on(split):
    boxes, odd = split.objects.boxes.copy(), np.arange(len(split.objects.boxes)) % 2 == 1
    boxes[odd, 2] = boxes[odd, 0]
    nothing = replace(split, objects=split.objects._replace(boxes=boxes, crowd=~odd))
    examples = training_examples(nothing, (128, 128), JITTER, 8, seed=0)
    assert not any(examples[n].valid.any() for n in range(20))


def test_evaluation_pads_the_last_batch(split):
    examples = evaluation_examples(split, (128, 128), batch_size=50)
    assert len(examples) == 150
    np.testing.assert_array_equal(examples[127][0], load_image(split, 127))
    assert not examples[128][0].any()
