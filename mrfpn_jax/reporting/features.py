"""What the neck gives the heads: a heat map of each level, and CAM's channel weights."""

import os
from contextlib import suppress
from typing import Any, NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np

from mrfpn_jax.data.augment import fit, place_image
from mrfpn_jax.data.canvases import canvases, choose
from mrfpn_jax.data.images import Unreadable, load_image
from mrfpn_jax.data.records import Split
from mrfpn_jax.devices import Devices
from mrfpn_jax.inspection.pictures import Picture, shrunk
from mrfpn_jax.models.build import build_detector
from mrfpn_jax.models.necks.cam import CHANNEL_WEIGHTS
from mrfpn_jax.trained.model import Trained

_PICTURES, _SIDE = 3, 220
_HEAT_SHARE = 0.75


class Features(NamedTuple):
    maps: list[Picture]  # the picture, and then each level
    channel_weights: list[float]  # none without CAM


def features(model: Trained, split: Split) -> list[Features]:
    """Of a few pictures that share the commonest canvas, so that it compiles once."""
    devices, detector = Devices("float32"), build_detector(model.config)

    def pyramid(module: Any, image: jax.Array, size: jax.Array) -> dict[int, jax.Array]:
        maps = module.features(module.normalized(image[None], size[None]), train=False)
        return {level: jnp.abs(x[0]).mean(-1) for level, x in maps.items()}

    def run(variables: Any, image: jax.Array, size: jax.Array) -> Any:
        return detector.apply(variables, image, size, method=pyramid, mutable=CHANNEL_WEIGHTS)

    compiled, choices = (
        jax.jit(run, compiler_options=devices.compiler_options),
        canvases(model.config.data.image_size),
    )
    chosen = choose(split.upright_sizes, choices)
    canvas = choices[commonest := np.bincount(chosen).argmax()]
    (members,), found = np.nonzero(chosen == commonest), []
    for position in members[:: -(-len(members) // _PICTURES)].tolist():
        with suppress(Unreadable):
            pixels = load_image(split, position)
            image, size = place_image(pixels, fit(pixels.shape, canvas.frame), canvas.shape)
            levels, sown = jax.device_get(compiled(model.variables, image, size))
            small = shrunk(pixels, _SIDE)
            maps = [Picture(small, os.path.basename(split.files[position]))]
            maps += [Picture(_heated(small, x, size / 2**n), f"P{n}") for n, x in levels.items()]
            found.append(Features(maps, np.ravel(jax.tree.leaves(sown)).tolist()))
    return found


def _heated(picture: np.ndarray, strength: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """`cells` is how many rows and columns the picture covers: the rest are padding."""
    rows, columns = (
        ((np.arange(side) + 0.5) * count / side).astype(int)
        for side, count in zip(picture.shape, cells, strict=False)
    )
    heat = strength[np.ix_(rows, columns)]
    heat = (255 * (heat - heat.min()) / (np.ptp(heat) or 1)).astype(np.uint8)
    colours = cv2.applyColorMap(heat, cv2.COLORMAP_INFERNO)[..., ::-1]
    return (_HEAT_SHARE * colours + (1 - _HEAT_SHARE) * picture).astype(np.uint8)
