"""MRFPN+ and our EfficientDet of each size take turns on one image, NMS included."""

import statistics
from collections.abc import Callable

import jax
import numpy as np

import mrfpn_jax
from benchmarks.worker import timed
from mrfpn_jax.config.derived import LONG_RUN_MODEL
from mrfpn_jax.config.keys import fill_unset
from mrfpn_jax.config.validation import validated
from mrfpn_jax.devices import Devices
from mrfpn_jax.evaluation.evaluator import jit_detect
from mrfpn_jax.models.build import build_detector
from mrfpn_jax.models.variables import initial_variables
from mrfpn_jax.weights.timm import default_conventions

_TURNS = 30


def _prediction(name: str, devices: Devices) -> Callable[[], object]:
    config = validated(mrfpn_jax.get_config(name))
    fill_unset(config, default_conventions(config.model.backbone) | LONG_RUN_MODEL)
    fill_unset(config, {"model.num_classes": 80, "eval.max_detections": 100})
    # The weights are random, so no score may be too low for NMS.
    detector = build_detector(config, devices.dtype).clone(min_score=0.0)
    size = config.data.image_size
    images = np.random.default_rng(0).integers(0, 256, (devices.count, *size, 3), np.uint8)
    batch = devices.shard((images, np.tile(np.int32(size), (devices.count, 1))))
    variables = devices.replicate(initial_variables(detector, seed=0))
    detect = jit_detect(detector, devices).lower(variables, *batch).compile()
    return lambda: jax.block_until_ready(detect(variables, *batch))


def main() -> None:
    devices = Devices()
    for size in range(3):
        names = f"mrfpn_plus_d{size}", f"efficientdet_d{size}"
        runs = [_prediction(name, devices) for name in names]
        with devices.reusing_memory():
            turns = [[timed(run) for run in runs] for _ in range(_TURNS)]
        for name, seconds in zip(names, zip(*turns, strict=True), strict=True):
            print(f"{name}: {1000 * statistics.median(seconds):.0f} ms", flush=True)


if __name__ == "__main__":
    main()
