from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from mrfpn_jax.ops import boxes as box_ops
from mrfpn_jax.ops.activations import swish
from mrfpn_jax.ops.anchors import Anchors
from mrfpn_jax.ops.depthwise import depthwise_conv
from mrfpn_jax.ops.losses import focal_loss, huber_loss
from mrfpn_jax.ops.matching import match
from mrfpn_jax.ops.nms import nms, top_pairs
from mrfpn_jax.ops.normalization import batch_norm, identity
from mrfpn_jax.ops.resize import halve, resize
from tests.helpers import plain_iou, random_boxes


def assert_same_values_and_gradients(ours, plain, *inputs, tolerance=1e-4):
    def both(function):
        y, backward = jax.vjp(function, *inputs)
        return y, backward(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    got, expected = (jax.tree.leaves(jax.jit(partial(both, f))()) for f in (ours, plain))
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("padding", ["same", "symmetric"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [3, 5])
@pytest.mark.parametrize("shape", [(2, 8, 44, 5), (1, 7, 23, 16), (3, 1, 2, 3), (1, 5, 1, 2)])
def test_depthwise_equals_lax(shape, size, stride, padding):
    def plain(x, kernel):
        pads = "SAME" if padding == "same" else [(size // 2, size // 2)] * 2
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(
            x, kernel[:, :, None], (stride, stride), pads, None, None, layout, shape[-1]
        )

    ours = partial(depthwise_conv, stride=stride, padding=padding)
    assert_same_values_and_gradients(
        ours, plain, normal(0, *shape), normal(1, size, size, shape[-1])
    )


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_accelerators_get_the_stock_depthwise(platform):
    gradient = jax.jit(jax.grad(lambda x, k: (depthwise_conv(x, k) ** 2).sum(), (0, 1)))
    traced = gradient.trace(normal(0, 1, 8, 8, 4), normal(1, 3, 3, 4))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.convolution" in text) == (platform != "cpu")


@pytest.mark.parametrize(
    ("activation", "plain_activation"), [(identity, identity), (swish, jax.nn.silu)]
)
def test_batch_norm_equals_autodiff(activation, plain_activation):
    def plain(x, scale, bias):
        standard = (x - x.mean((0, 1, 2))) / jnp.sqrt(x.var((0, 1, 2)) + 1e-3)
        return plain_activation(standard * scale + bias)

    def ours(x, scale, bias):
        return batch_norm(x, scale, bias, 1e-3, activation)[0]

    x = 2 * normal(0, 3, 5, 4, 6) + 3
    assert_same_values_and_gradients(ours, plain, x, normal(1, 6), normal(2, 6))


def test_swish_equals_silu():
    assert_same_values_and_gradients(swish, jax.nn.silu, np.linspace(-90, 90, 999, dtype="f"))


@pytest.mark.parametrize("padding", ["same", "symmetric"])
@pytest.mark.parametrize("shape", [(2, 8, 5, 3), (1, 1, 2, 2)])
def test_halve_equals_a_max_pool(shape, padding):
    pads = "SAME" if padding == "same" else [(0, 0), (1, 1), (1, 1), (0, 0)]

    def plain(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), pads)

    assert_same_values_and_gradients(partial(halve, padding=padding), plain, normal(0, *shape) - 9)


def test_resize_between_levels_that_do_not_halve():
    row = np.float32([5, 1, -2, -4, -7]).reshape(1, 1, 5, 1)
    assert resize(row, (1, 3)).ravel().tolist() == [5, -2, -7]
    assert resize(row[:, :, :3], (1, 5)).ravel().tolist() == [5, 5, 1, 1, -2]


@pytest.mark.parametrize("gamma", [0.0, 1.5, 2.0])
def test_focal_loss_equals_optax(gamma):
    logits, targets = 4 * normal(0, 500), normal(1, 500) > 0
    assert_same_values_and_gradients(
        lambda x: focal_loss(x, targets, 0.25, gamma),
        lambda x: optax.sigmoid_focal_loss(x, targets.astype("f"), alpha=0.25, gamma=gamma),
        logits,
    )


def test_focal_loss_stays_finite_for_huge_logits():
    logits, targets = np.float32([-1e4, 1e4, -1e4, 1e4]), np.array([True, True, False, False])
    loss, gradient = jax.value_and_grad(lambda x: focal_loss(x, targets, 0.25, 1.5).sum())(logits)
    assert loss == pytest.approx(1e4)
    np.testing.assert_allclose(gradient, [-0.25, 0, 0, 0.75])


def test_huber_loss_equals_optax():
    ours, plain = partial(huber_loss, delta=0.1), partial(optax.huber_loss, delta=0.1)
    assert_same_values_and_gradients(ours, plain, 0.2 * normal(0, 500), tolerance=1e-6)


def test_box_coding():
    offsets = box_ops.encode(np.float32([10, 0, 30, 5]), np.float32([0, 0, 10, 10]))
    np.testing.assert_allclose(offsets, [1.5, -0.25, np.log(2), np.log(0.5)], rtol=1e-6)
    boxes, anchors = (random_boxes(np.random.default_rng(seed), 99) for seed in (0, 1))
    decoded = box_ops.decode(box_ops.encode(boxes, anchors), anchors)
    np.testing.assert_allclose(decoded, boxes, atol=1e-4)


def test_anchors_by_hand():
    boxes = Anchors(4, 1, ((1, 1), (2, 0.5))).boxes((8, 16), [(1, 2)])
    expected = [[-12, -12, 20, 20], [-28, -4, 36, 12], [-4, -12, 28, 20], [-20, -4, 44, 12]]
    assert boxes.tolist() == expected


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("slots", [3, 19])
def test_matching_equals_a_plain_loop(seed, slots):
    random = np.random.default_rng(seed)
    anchors = random_boxes(random, 300)
    boxes = random_boxes(random, 3 * slots).reshape(3, slots, 4)
    boxes[2, 1] = boxes[2, 0]  # two objects claim one anchor
    valid = random.random((3, slots)) < np.array([[0], [0.5], [1]])
    matched, positive = jax.jit(match)(anchors, boxes, valid, 0.5)
    for image in range(3):
        table = np.array([[plain_iou(a, b) for a in anchors] for b in boxes[image]])
        table[~valid[image]] = -1
        expected = np.where(table.max(0) >= 0.5, table.argmax(0), -1)
        for slot in np.flatnonzero(valid[image])[::-1]:
            expected[table[slot].argmax()] = slot
        np.testing.assert_array_equal(np.where(positive[image], matched[image], -1), expected)


@pytest.mark.parametrize("count", [1, 40, 400, 5000])
def test_top_pairs_equal_a_full_sort(count):
    logits = normal(count, 200, 7) + 2 * normal(1, 200, 1)
    values, anchors, labels = top_pairs(jnp.asarray(logits), count)
    np.testing.assert_array_equal(values, np.sort(logits, None)[::-1][:count])
    np.testing.assert_array_equal(logits[anchors, labels], values)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("method", ["hard", "soft"])
def test_nms_equals_a_plain_loop(method, seed):
    random = np.random.default_rng(seed)
    boxes, labels = random_boxes(random, 150), random.integers(0, 2, 150)
    scores = random.random(150, np.float32) * (np.arange(150) < 120)
    left, expected = {n: score for n, score in enumerate(scores) if score}, {}
    while left:
        best = max(left, key=left.get)
        expected[best] = left.pop(best)
        for other in [n for n in left if labels[n] == labels[best]]:
            overlap = plain_iou(boxes[best], boxes[other])
            if method == "soft":
                left[other] *= np.exp(-(overlap**2) / 0.5)
            elif overlap > 0.3:
                del left[other]
    kept, kept_scores = nms(*map(jnp.asarray, (boxes, scores, labels)), 130, method, 0.3)
    assert kept[kept_scores > 0].tolist() == list(expected)
    np.testing.assert_allclose(kept_scores[: len(expected)], list(expected.values()), rtol=1e-4)
