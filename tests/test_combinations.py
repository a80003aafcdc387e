"""Every backbone family, neck and head together, by config alone.

Compiling 48 whole steps takes a quarter of an hour. So each detector runs as it is built, but
each of its parts is compiled only when it first appears.
"""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest

from mrfpn_jax.config.parts import NECKS
from mrfpn_jax.models.build import build_detector
from mrfpn_jax.models.variables import variable_shapes
from tests.tiny import combined, random_variables, shapes_batch

pytestmark = pytest.mark.usefixtures("quick_compiles", "small_backbones")

COMPILED = {}


def compiled_once(choices, call, arguments, options, context):
    name = context.module.name
    if name not in choices or context.method_name != "__call__":
        return call(*arguments, **options)
    part, variables = context.module.unbind()
    jitted = jax.jit(partial(part.apply, train=True, mutable="batch_stats"))
    return COMPILED.setdefault((name, choices[name]), jitted)(variables, arguments[0])[0]


@pytest.mark.parametrize("head", ["efficientdet", "retinanet", "fcos", "atss"])
@pytest.mark.parametrize("neck", NECKS)
@pytest.mark.parametrize("backbone", ["efficientnet_b0", "mobilenetv2", "resnext101_32x8d"])
def test_a_step_moves_every_part_and_lowers_the_loss(backbone, neck, head):
    settings = {"model__padding": "symmetric", "model__neck__extra_from": "neck"}
    detector, batch = build_detector(combined(backbone, neck, head, **settings)), shapes_batch(2)
    variables = random_variables(variable_shapes(detector))
    choices = {"backbone": backbone, "neck": neck, "class_head": head, "box_head": head}

    def loss(params):
        with nn.intercept_methods(partial(compiled_once, choices)):
            return sum(detector.apply(variables | params, batch, method="loss").values())

    params = {"params": variables["params"]}
    before, gradients = jax.device_get(jax.value_and_grad(loss)(params))
    norms = [sum((x * x).sum() for x in jax.tree.leaves(g)) for g in gradients["params"].values()]
    assert all(0 < norm < np.inf for norm in norms)
    rate = 1e-3 * before / sum(norms)
    after = loss(jax.tree.map(lambda x, gradient: x - rate * gradient, params, gradients))
    assert 1 - after / before == pytest.approx(1e-3, rel=0.2)
