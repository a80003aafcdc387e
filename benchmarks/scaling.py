"""Partitions a train step over simulated devices, and estimates its scaling on a TPU pod."""

import argparse
import math
import re
from collections import Counter
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from ml_collections import ConfigDict

import mrfpn_jax
from mrfpn_jax.config.derived import derive_length, derive_schedule
from mrfpn_jax.config.keys import fill_unset
from mrfpn_jax.config.validation import validated
from mrfpn_jax.data.canvases import canvases
from mrfpn_jax.devices import Devices
from mrfpn_jax.mask_patches import SIDE
from mrfpn_jax.models.build import build_detector
from mrfpn_jax.structures import Batch
from mrfpn_jax.training.packing import Packing
from mrfpn_jax.training.state import state_shapes
from mrfpn_jax.training.step import jit_train_step
from mrfpn_jax.weights.timm import default_conventions

_COCO_IMAGES, _COCO_CLASSES, _COCO_SLOTS = 118_287, 80, 96
# TPU v5e: its slices, and its links as the book "How to Scale Your Model" gives them.
_SLICES = ((2, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_HOP_SECONDS, _LINK_BYTES_A_SECOND = 1e-6, 9e10
_COLLECTIVE = re.compile(r"= (.*?) (all-[\w-]+?|collective-\w+|reduce-scatter)(?:-start)?\(")


class Collective(NamedTuple):
    kind: str
    shapes: list[tuple[int, ...]]
    size: int  # in bytes


def collectives(program: str) -> list[Collective]:
    found = []
    for results, kind in _COLLECTIVE.findall(program):
        arrays = re.findall(r"(\d*)\[([\d,]*)\]", results)
        shapes = [tuple(map(int, filter(None, sides.split(",")))) for _, sides in arrays]
        bits = (
            int(width or 8) * math.prod(x) for (width, _), x in zip(arrays, shapes, strict=True)
        )
        found.append(Collective(kind, shapes, sum(bits) // 8))
    return found


def partitioned_step(config: ConfigDict, stock: bool) -> tuple[list[Collective], int]:
    """Its collectives, and the model's bytes. `stock` takes an accelerator's plain operations."""

    def plain(*arguments: Any, default: Any, **_: Any) -> Any:
        return default(*arguments)

    devices, size = Devices("float32"), config.train.batch_size
    packing = Packing(detector := build_detector(config, devices.dtype))
    state = state_shapes(packing, config.train)

    def like(dtype: Any, *shape: int) -> Any:
        return jax.ShapeDtypeStruct((size, *shape), dtype)

    batch = Batch(
        images=like(np.uint8, *canvases(config.data.image_size)[0].shape, 3),
        sizes=like(np.int32, 2),
        boxes=like(np.float32, _COCO_SLOTS, 4),
        labels=like(np.int32, _COCO_SLOTS),
        valid=like(bool, _COCO_SLOTS),
        masks=like(np.uint8, _COCO_SLOTS, SIDE, SIDE // 8),
    )
    jax.clear_caches()  # the layers keep their traces
    choose = plain if stock else jax.lax.platform_dependent
    with mock.patch.object(jax.lax, "platform_dependent", choose):
        step = jit_train_step(detector, packing, config.train, devices)
        lowered = step.lower(state, batch, np.uint32(0), np.int32(0))
    program = lowered.compile({"xla_backend_optimization_level": 0}).as_text()
    return collectives(program), sum(4 * vector.size for vector in state.model.values())


def _on_coco(name: str, batch_size: int) -> ConfigDict:
    config = validated(mrfpn_jax.get_config(name))
    config.train.batch_size = batch_size
    fill_unset(config, {"model.num_classes": _COCO_CLASSES, "eval.max_detections": 100})
    fill_unset(config, default_conventions(config.model.backbone))
    derive_length(config, _COCO_IMAGES)
    derive_schedule(config, _COCO_IMAGES)
    return config


def exchange_seconds(count: int, size: int, sides: tuple[int, int]) -> float:
    """Each all-reduce crosses the slice and comes back; each byte passes a link twice."""
    hops, chips = 2 * (sum(sides) - 2), math.prod(sides)
    return count * hops * _HOP_SECONDS + 2 * size * (1 - 1 / chips) / _LINK_BYTES_A_SECOND


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default="mrfpn_d1_pod")
    parser.add_argument("--devices", type=int, default=64)
    parser.add_argument("--image-ms", type=float, default=5, help="a chip's time for one image")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", args.devices)
    for stock in (False, True):
        found, weights = partitioned_step(_on_coco(args.config, 2 * args.devices), stock)
        size, kinds = sum(x.size for x in found), dict(Counter(x.kind for x in found))
        print(
            f"{'stock' if stock else 'own'} convolutions: {kinds}, "
            f"{size / 1e6:.1f} MB for {weights / 1e6:.1f} MB of weights"
        )
    print("| chips | exchanges, ms | efficiency at 4 images a chip | at 1 |\n|-|-|-|-|")
    for sides in _SLICES:
        ms = 1000 * exchange_seconds(len(found), size, sides)
        shares = (f"{n * args.image_ms / (n * args.image_ms + ms):.0%}" for n in (4, 1))
        print(f"| {math.prod(sides)} | {ms:.1f} | {' | '.join(shares)} |")


if __name__ == "__main__":
    main()
