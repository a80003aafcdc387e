"""FPN and MGFPN against NumPy, and against the MGFPN paper's weight counts."""

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from mrfpn_jax.models.necks.fpn import FPN
from tests.helpers import relative_error
from tests.numerics import normal
from tests.tiny import random_variables


def convolved(x, kernel, bias=0, stride=1):
    size, _, depth, _ = kernel.shape
    padded = np.pad(x, ((0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))
    groups = x.shape[-1] // depth
    pairs = zip(np.split(windows, groups, 3), np.split(kernel, groups, 3), strict=True)
    y = np.concatenate([np.einsum("bhwcij,ijco->bhwo", *pair) for pair in pairs], 3)
    return y[:, ::stride, ::stride] + bias


def dense(x, layer):
    return x @ layer["kernel"] + layer["bias"]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def mgconv(x, layers):
    mixed = layers["mixed"]
    y = np.concatenate([convolved(x, mixed[f"kernel{k}"]) for k in (3, 5, 7, 9)], 3) + mixed["bias"]
    hidden = dense(y.mean((1, 2)), layers["squeeze"]).clip(0)
    return y * sigmoid(dense(hidden, layers["excite"]))[:, None, None]


@pytest.mark.parametrize(
    "switches",
    [
        {"extra_from": "backbone"},
        {"mgconv": True, "attention": "add", "attention_groups": 8},
        {"attention": "gate", "attention_groups": "unfixed"},
    ],
)
def test_the_neck(switches):
    neck = FPN(32, **switches)
    maps = {3: normal(3, 2, 12, 20, 12), 4: normal(4, 2, 6, 10, 16), 5: normal(5, 2, 3, 5, 32)}
    variables = random_variables(jax.eval_shape(neck.init, jax.random.key(0), maps))
    params = variables["params"]

    def lateral(level):
        x, layer = maps[level], params[f"lateral{level}"]
        y = mgconv(x, layer) if neck.mgconv else convolved(x, **layer)
        if neck.attention == "none":
            return y
        layers = params[f"attention{level}"]
        context = dense(convolved(x, **layers["grouped"]), layers["pointwise"])
        return y + context if neck.attention == "add" else y * sigmoid(context)

    sums = {5: lateral(5)}
    for level in (4, 3):
        sums[level] = lateral(level) + sums[level + 1].repeat(2, 1).repeat(2, 2)
    expected = {level: convolved(sums[level], **params[f"output{level}"]) for level in (3, 4, 5)}
    top = maps[5] if neck.extra_from == "backbone" else expected[5]
    expected[6] = convolved(top, **params["output6"], stride=2)
    expected[7] = convolved(expected[6].clip(0), **params["output7"], stride=2)
    ours = jax.jit(neck.apply)(variables, maps)
    assert list(ours) == list(expected)
    assert max(relative_error(ours[level], x) for level, x in expected.items()) < 1e-5


@pytest.mark.parametrize(
    ("switches", "sources"),
    [
        ({}, {2: [2, 3, 4, 5], 3: [3, 4, 5], 4: [4, 5], 5: [5], 6: [5]}),
        ({"top_down": False}, {2: [2], 3: [3], 4: [4], 5: [5], 6: [5]}),
        ({"laterals": False}, {level: [5] for level in range(2, 7)}),
        ({"level": 2}, {2: [2, 3, 4, 5]}),
        ({"level": 4, "top_down": False}, {4: [4]}),
    ],
)
def test_each_ablation_draws_on_its_own_levels(switches, sources):
    neck = FPN(4, extra_from="subsample", **switches)
    maps = {n: normal(n, 1, 64 >> n, 64 >> n, 4) for n in range(2, 6)}
    variables = random_variables(jax.eval_shape(neck.init, jax.random.key(0), maps))
    run = jax.jit(neck.apply)
    usual, changed = run(variables, maps), {n: run(variables, maps | {n: -maps[n]}) for n in maps}
    found = {m: [n for n in maps if (changed[n][m] != x).any()] for m, x in usual.items()}
    assert found == sources
    assert all(x.shape == (1, 64 >> n, 64 >> n, 4) for n, x in usual.items())


def weights_on_resnet50(layer, **switches):
    maps = {n: jax.ShapeDtypeStruct((1, 64 >> n, 64 >> n, 64 << n), np.float32) for n in (3, 4, 5)}
    shapes = jax.eval_shape(FPN(256, **switches).init, jax.random.key(0), maps)
    return sum(x.size for path, x in flatten_dict(shapes).items() if layer in path and x.ndim > 1)


@pytest.mark.parametrize(
    ("groups", "count"),
    [
        ((1, 2, 4, 8), 10_063_872),
        ((1, 4, 8, 16), 6_064_128),
        ((1, 8, 4, 16), 6_752_256),
        ((1, 8, 8, 8), 6_508_544),
    ],
)
def test_mgconvs_weight_count(groups, count):
    assert weights_on_resnet50("mixed", mgconv=True, mgconv_groups=groups) == count


@pytest.mark.parametrize(("groups", "count"), [(32, 258_048), (64, 129_024), (256, 32_256)])
def test_contextual_attentions_weight_count(groups, count):
    assert weights_on_resnet50("grouped", attention="add", attention_groups=groups) == count
