"""Every backbone family, neck and head together, by config alone."""

import itertools

import jax
import numpy as np
import pytest

from mrfpn_jax.config.parts import NECKS
from tests.tiny import combined, one_step, shapes_batch, shrink_backbones

RESNETS = itertools.cycle(["resnet18", "resnet50", "resnext101_32x8d"])
CASES = [
    (family or next(RESNETS), neck, head)
    for family in ("efficientnet_b0", "mobilenetv2", None)
    for neck in NECKS
    for head in ("efficientdet", "retinanet", "fcos", "atss")
] + [
    ("efficientnet_b0", "mrfpn", "faster_rcnn"),
    ("mobilenetv2", "mgfpn", "mask_rcnn"),
]


@pytest.mark.parametrize(("backbone", "neck", "head"), CASES)
def test_a_step_trains_every_part(backbone, neck, head, monkeypatch):
    shrink_backbones(monkeypatch)
    config = combined(backbone, neck, head, train__weight_decay=0, train__ema_decay=0)
    before, after, metrics = one_step(config, shapes_batch(2 * jax.device_count()))
    assert all(loss > 0 for loss in metrics.losses.values())
    for part, weights in before["params"].items():
        moved = jax.tree.leaves(jax.tree.map(np.not_equal, weights, after["params"][part]))
        assert any(map(np.any, moved)), part
