"""What XLA would not split among devices by itself. As a script, it works on simulated ones."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from benchmarks.scaling import collectives, exchange_seconds, partitioned_step
from mrfpn_jax.devices import Devices
from mrfpn_jax.models.build import build_detector
from mrfpn_jax.training.packing import Packing
from mrfpn_jax.training.state import initial_state
from mrfpn_jax.training.step import jit_train_step
from tests.helpers import ROOT
from tests.tiny import combined, random_variables, shapes_batch, shrink_backbones

pytestmark = pytest.mark.usefixtures("quick_compiles")

CASES = {
    "atss": ("resnext101_32x8d", "fpn", "atss"),
    "mask_rcnn": ("resnet18", "mgfpn", "mask_rcnn"),
}
PARTITIONED = CASES | {
    "mrfpn": ("efficientnet_b0", "mrfpn", "efficientdet"),
    "retinanet": ("resnet18", "fpn", "retinanet"),
    "soft_label": ("resnet18", "fpn", "soft_label"),
    "fcos": ("mobilenetv2", "mgfpn", "fcos"),
}


def step_on_all_devices(case):
    """Its losses and gradient norm, and its kinds of collective."""
    few = {"model__head__roi_samples": 16, "model__head__train_proposals": 32}
    config, devices = combined(*CASES[case], model__freeze_bn=True, **few), Devices()
    with pytest.MonkeyPatch.context() as patch:
        shrink_backbones(patch)
        packing = Packing(detector := build_detector(config))
        state = initial_state(packing.pack(random_variables(packing.shapes)), config.train)
        arguments = state, shapes_batch(4), np.uint32(0), np.int32(0)
        lowered = jit_train_step(detector, packing, config.train, devices).lower(*arguments)
    step = lowered.compile({"xla_backend_optimization_level": 0})
    metrics = step(*arguments)[1]
    figures = jax.tree.map(float, metrics.losses | {"norm": metrics.gradient_norm})
    return figures, sorted({found.kind for found in collectives(step.as_text())})


def partitioned(case, convolutions):
    """Its kinds of collective, and their bytes over those of the weights."""
    config = combined(*PARTITIONED[case], train__batch_size=2 * jax.device_count())
    shrink_backbones(pytest.MonkeyPatch())
    found, weights = partitioned_step(config, stock=convolutions == "stock")
    return sorted({x.kind for x in found}), sum(x.size for x in found) / weights


def on_simulated(devices, function, *arguments):
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-m", "tests.test_sharding", function.__name__, *arguments]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=env))


@pytest.mark.parametrize("case", CASES)
def test_four_devices_take_the_step_of_one_and_gather_nothing(case):
    figures, kinds = on_simulated(4, step_on_all_devices, case)
    assert kinds == ["all-reduce"]
    assert figures == pytest.approx(step_on_all_devices(case)[0], rel=1e-4)


@pytest.mark.parametrize(
    ("case", "convolutions"),
    [
        pytest.param(
            case, kind, marks=[] if (case, kind) == ("mrfpn", "stock") else pytest.mark.long
        )
        for case in PARTITIONED
        for kind in ("stock", "own")
    ],
)
def test_64_devices_exchange_only_gradients_and_statistics(case, convolutions, record_property):
    kinds, traffic = on_simulated(64, partitioned, case, convolutions)
    record_property("traffic", traffic)
    assert kinds == ["all-reduce"]
    # A head's weights are summed for each level. One image's activations would be far more.
    assert 0.9 < traffic < 5


def test_collectives_are_counted_and_sized():
    program = """
      %a = (f32[3,4]{1,0}, bf16[5]{0}) all-reduce(%x, %y), channel_id=1
      %b = pred[] all-gather-start(%z)
      %c = s32[2]{0} all-to-all(%w)
      %d = f32[9]{0} add(%all-reduce.1, %x)
    """
    assert collectives(program) == [
        ("all-reduce", [(3, 4), (5,)], 58),
        ("all-gather", [()], 1),
        ("all-to-all", [(2,)], 8),
    ]
    assert exchange_seconds(100, 9e7, (2, 2)) == pytest.approx(100 * 4e-6 + 1.5e-3)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
