"""The necks against NumPy, with each equation written out."""

import jax
import numpy as np
import pytest

from mrfpn_jax.models.necks.bifpn import BiFPN
from mrfpn_jax.models.necks.cam import allocate_channels, balanced_map
from mrfpn_jax.models.necks.mrfpn import MRFPN
from mrfpn_jax.ops.normalization import batch_norm, identity


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def up(x):
    return x.repeat(2, 1).repeat(2, 2)


def windows(x):
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=np.nan)
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))  # [B, H, W, C, 3, 3]


def down(x):
    return np.nanmax(windows(x)[:, 1::2, 1::2], (4, 5))


def random_pyramid(widths, seed=0, batch=2, dtype=np.float32):
    random = np.random.default_rng(seed)
    return {
        level: random.normal(size=(batch, 2 ** (7 - level), 2 ** (7 - level), width)).astype(dtype)
        for level, width in enumerate(widths, 3)
    }


def random_variables(module, pyramid):
    random, shapes = (
        np.random.default_rng(1),
        jax.eval_shape(module.init, jax.random.key(0), pyramid),
    )

    def draw(path, leaf):
        low = 0.5 if path[-1].key in ("var", "fusion") else -1
        return random.uniform(low, 1.5, leaf.shape).astype("f")

    return jax.tree.map_with_path(draw, shapes)


def project(x, params, stats):
    x = x @ params["conv"]["kernel"] + params["bias"]
    standard = (x - stats["norm"]["mean"]) / np.sqrt(stats["norm"]["var"] + 1e-3)
    return standard * params["norm"]["scale"] + params["norm"]["bias"]


def plain_cell(variables, pyramid, skip):
    def node(name, *edges):
        params, stats = (variables[kind][f"cell0_{name}"] for kind in ("params", "batch_stats"))
        x = sum(w * x for w, x in zip(params["fusion"], edges, strict=True))
        x = x / (params["fusion"].sum() + 1e-4)
        patches = np.nan_to_num(windows(x * sigmoid(x)))
        x = np.einsum("bhwcij,ijc->bhwc", patches, params["depthwise"]["kernel"])
        return project(x, params["pointwise"], stats["pointwise"])

    in3, in4, in5, in6, in7 = pyramid.values()
    td6 = node("td6", in6, up(in7))
    td5 = node("td5", in5, up(td6))
    td4 = node("td4", in4, up(td5))
    if skip == "same":
        out3 = node("out3", in3, up(td4))
        out4 = node("out4", in4, td4, down(out3))
        out5 = node("out5", in5, td5, down(out4))
        out6 = node("out6", in6, td6, down(out5))
        out7 = node("out7", in7, down(out6))
    elif skip == "coarser":
        out3 = node("out3", in3, up(td4))
        out4 = node("out4", td4, down(out3))
        out5 = node("out5", down(in4), td5, down(out4))
        out6 = node("out6", down(in5), td6, down(out5))
        out7 = node("out7", down(in6), in7, down(out6))
    else:
        out3 = node("out3", in3, up(in4), up(td4))
        out4 = node("out4", up(in5), td4, down(out3))
        out5 = node("out5", up(in6), td5, down(out4))
        out6 = node("out6", td6, down(out5))
        out7 = node("out7", in7, down(out6))
    return {3: out3, 4: out4, 5: out5, 6: out6, 7: out7}


def assert_pyramids_equal(ours, expected):
    assert list(ours) == list(expected)
    for level, x in expected.items():
        np.testing.assert_allclose(ours[level], x, rtol=1e-4, atol=1e-4 * np.abs(x).max())


@pytest.mark.parametrize("skip", ["same", "coarser", "finer"])
def test_each_wiring(skip):
    neck, pyramid = BiFPN(width=4, cells=1, skip=skip), random_pyramid([4] * 5)
    variables = random_variables(neck, pyramid)
    ours = jax.jit(neck.apply)(variables, pyramid)
    assert_pyramids_equal(ours, plain_cell(variables, pyramid, skip))


FUSED = {
    3: np.float32([[1, 2, 0, -1], [3, 0, -2, -3], [0, 0, 1, 1], [0, -9, 1, 6]]).reshape(1, 4, 4, 1),
    4: np.float32([[3, -5], [0, 3]]).reshape(1, 2, 2, 1),
    5: np.float32([[-3]]).reshape(1, 1, 1, 1),
}
# Level 3 pools to [[3, 0], [0, 6]]; with level 4 and -3, a third of the sum is:
BALANCED = np.array([[1, -8 / 3], [-1, 2]])


@pytest.mark.parametrize(("pooling", "pooled"), [("avg", -1 / 6), ("max", 2), ("avg+max", 11 / 6)])
def test_cam_by_hand(pooling, pooled):
    residual = {level: x + 10 for level, x in FUSED.items()}
    expected = {level: sigmoid(pooled) * x + x for level, x in residual.items()}
    assert_pyramids_equal(allocate_channels(FUSED, residual, pooling), expected)


def test_cam_without_attention_adds_the_balanced_map():
    balanced = BALANCED.reshape(1, 2, 2, 1)
    expected = {3: FUSED[3] + up(balanced), 4: FUSED[4] + balanced, 5: FUSED[5] + 2}
    assert_pyramids_equal(allocate_channels(FUSED, FUSED, "none"), expected)


def test_an_even_count_of_levels_balances_at_the_finer_middle():
    assert balanced_map(random_pyramid([1] * 4)).shape == (2, 8, 8, 1)


@pytest.mark.parametrize("residual_from", ["backbone", "neck"])
def test_the_whole_neck(residual_from):
    neck, maps = MRFPN(width=4, cells=1, residual_from=residual_from), random_pyramid([3, 5, 6])
    variables = random_variables(neck, maps)

    def lateral(level, x):
        return project(x, *(variables[k][f"lateral{level}"] for k in ("params", "batch_stats")))

    inputs = {level: lateral(level, x) for level, x in maps.items()}
    inputs[6] = down(lateral(6, maps[5]))
    inputs[7] = down(inputs[6])
    fused = plain_cell({kind: tree["bifpn"] for kind, tree in variables.items()}, inputs, "coarser")
    pooled = [fused[n].reshape(2, 4, side, 4, side, 4).max((2, 4)) for n, side in ((3, 4), (4, 2))]
    balanced = (sum(pooled) + fused[5] + up(fused[6]) + up(up(fused[7]))) / 5
    attention = sigmoid(balanced.mean((1, 2)) + balanced.max((1, 2)))[:, None, None]
    residual = inputs if residual_from == "backbone" else fused
    expected = {level: attention * x + x for level, x in residual.items()}
    assert_pyramids_equal(jax.jit(neck.apply)(variables, maps), expected)


@pytest.mark.parametrize("pooling", ["none", "max"])
def test_compiling_does_not_change_cams_gradient(pooling):
    """With `jnp.max` it does, by up to a third: see mrfpn_jax.ops.resize."""
    pyramid, weights = (random_pyramid([16] * 5, seed, 12, np.float64) for seed in (0, 1))
    scale = np.random.default_rng(2).normal(size=16)

    def score(pyramid):
        fused = {n: batch_norm(x, scale, scale, 1e-3, identity)[0] for n, x in pyramid.items()}
        return sum(
            (x * weights[n]).sum() for n, x in allocate_channels(fused, weights, pooling).items()
        )

    with jax.enable_x64():
        compiled = jax.jit(jax.grad(score))(pyramid)
        with jax.disable_jit():
            assert_pyramids_equal(compiled, jax.grad(score)(pyramid))
