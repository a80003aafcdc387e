"""Rectangular input: the canvases, and the plan that takes them in turns."""

from collections import Counter

import numpy as np
import pytest

from mrfpn_jax.data.augment import fit
from mrfpn_jax.data.canvases import canvases, choose, for_training
from mrfpn_jax.data.plan import Plan

USUAL = "800/1333"


def pictures(seed, count=500):
    """Mostly landscape, as photos are."""
    random = np.random.default_rng(seed)
    ratios = random.choice([4 / 3, 3 / 2, 3 / 4, 1, 16 / 9], count, p=[0.4, 0.25, 0.15, 0.1, 0.1])
    heights = random.integers(300, 700, count)
    return np.stack([heights, np.round(heights * ratios)], 1).astype(int)


def test_the_usual_canvases():
    wide = [(800, 800), (800, 1088), (800, 1216), (800, 1344)]
    assert {canvas.shape for canvas in canvases(USUAL)} == {*wide, *(x[::-1] for x in wide)}


@pytest.mark.parametrize("seed", range(3))
def test_a_picture_gets_the_short_side_unless_the_long_one_limits_it(seed):
    sizes, choices = np.random.default_rng(seed).integers(30, 3000, (300, 2)), canvases(USUAL)
    for size, chosen in zip(sizes, choose(sizes, choices), strict=True):
        placed = fit(size, choices[chosen].frame).size
        assert np.abs(placed - size * min(800 / size.min(), 1333 / size.max())).max() <= 0.5
        assert np.less_equal(placed, choices[chosen].shape).all()


def test_little_of_a_photos_canvas_is_padding():
    sizes = pictures(0)
    draws = list(Plan(sizes, USUAL, 4, seed=0, steps=200).draws())
    shown = sum(np.prod(fit(sizes[draw.image], draw.canvas.frame).size) for draw in draws)
    assert shown / sum(np.prod(draw.canvas.shape) for draw in draws) > 0.97


def test_a_rare_shape_gets_no_canvas_of_its_own():
    sizes = np.array([(480, 640)] * 200 + [(640, 480)] * 3)
    assert [canvas.shape for canvas in for_training(sizes, USUAL, 8)] == [(800, 1088)]
    assert len(for_training(sizes[-1:], USUAL, 8)) == 1


@pytest.mark.parametrize("seed", range(3))
def test_a_batch_has_one_shape_and_all_images_are_seen_equally_often(seed):
    plan = Plan(pictures(seed), USUAL, 8, seed, steps=250)
    draws = list(plan.draws())
    shapes = [{draw.canvas.shape for draw in draws[n : n + 8]} for n in range(0, 2000, 8)]
    assert {len(shape) for shape in shapes} == {1}
    assert set().union(*shapes) == set(plan.shapes())
    assert len(plan.shapes()) == 5
    counts = Counter(draw.image for draw in draws)
    assert len(counts) == 500
    assert {*counts.values()} <= {3, 4, 5}
    assert len({draw.seed for draw in draws}) == 2000


def test_a_step_depends_on_neither_the_start_nor_the_runs_length():
    whole = list(Plan(pictures(0), USUAL, 4, seed=7, steps=90).draws())
    assert list(Plan(pictures(0), USUAL, 4, seed=7, steps=60).draws(37)) == whole[148:240]
