"""What XLA would not split among devices by itself. As a script, it takes the steps on four."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from mrfpn_jax.devices import Devices
from mrfpn_jax.models.build import build_detector
from mrfpn_jax.training.packing import Packing
from mrfpn_jax.training.state import initial_state
from mrfpn_jax.training.step import jit_train_step
from tests.helpers import ROOT
from tests.tiny import collectives, combined, random_variables, shapes_batch, shrink_backbones

CASES = {
    "atss": ("resnext101_32x8d", "fpn", "atss"),
    "mask_rcnn": ("resnet18", "mgfpn", "mask_rcnn"),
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
    return figures, sorted({kind for _, kind in collectives(step)})


@pytest.mark.parametrize("case", CASES)
def test_four_devices_take_the_step_of_one_and_gather_nothing(case):
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-m", "tests.test_sharding", case]
    figures, kinds = json.loads(subprocess.check_output(command, cwd=ROOT, env=env))
    assert kinds == ["all-reduce"]
    assert figures == pytest.approx(step_on_all_devices(case)[0], rel=1e-4)


if __name__ == "__main__":
    print(json.dumps(step_on_all_devices(sys.argv[1])))
