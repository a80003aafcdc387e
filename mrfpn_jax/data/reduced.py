"""Small copies of large photos, so that training decodes each photo only once."""

import math
import os
import threading
from collections.abc import Iterable
from contextlib import suppress

import cv2
import numpy as np
import simplejpeg

from mrfpn_jax.config.image_size import ImageSize
from mrfpn_jax.data.augment import fit
from mrfpn_jax.data.canvases import canvases
from mrfpn_jax.data.images import Unreadable, load_image, upright_size
from mrfpn_jax.data.records import Split
from mrfpn_jax.data.threads import in_threads

_LARGE_PIXELS, _LARGE_SHRINK = 2_000_000, 1.5
_QUALITY = 95
_SHARE_OF_MEMORY = 0.25


class ReducedPhotos:
    """Loads pictures no larger than the strongest `zoom` needs.

    A large photo always passes through its copy, so results do not depend on what is kept.
    """

    def __init__(self, split: Split, image_size: ImageSize, zoom: float) -> None:
        self._split, self._zoom = split, zoom
        self._frames = {canvas.frame for canvas in canvases(image_size)}
        self._copies: dict[int, bytes] = {}
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._room, self._lock = _SHARE_OF_MEMORY * memory, threading.Lock()

    def load(self, position: int, shrink: float) -> np.ndarray:
        """The upright picture, up to `shrink` times smaller than in full."""
        if not self._is_large(position):
            return load_image(self._split, position, shrink)
        return simplejpeg.decode_jpeg(self._copy(position))

    def prepare(self, positions: Iterable[int]) -> None:
        """Makes the copies now, so that no step waits for them."""

        def make(position: int) -> None:
            if self._room > 0:
                # The step that draws an unreadable image reports it.
                with suppress(Unreadable):
                    self._copy(position)

        if (self._split.sizes.prod(1, np.int64) >= _LARGE_PIXELS).any():
            in_threads("Reducing large photos", make, list(filter(self._is_large, set(positions))))

    def _sizes(self, position: int) -> tuple[tuple[int, int], tuple[int, int]]:
        full = upright_size(self._split, position)
        return full, max(fit(full, frame, self._zoom).size for frame in self._frames)

    def _is_large(self, position: int) -> bool:
        full, needed = self._sizes(position)
        return math.prod(full) >= _LARGE_PIXELS and max(full) >= _LARGE_SHRINK * max(needed)

    def _copy(self, position: int) -> bytes:
        if (copy := self._copies.get(position)) is None:
            full, needed = self._sizes(position)
            pixels = load_image(self._split, position, shrink=max(full) / max(needed))
            pixels = cv2.resize(pixels, needed[::-1], interpolation=cv2.INTER_AREA)
            copy = simplejpeg.encode_jpeg(pixels, _QUALITY, colorsubsampling="444")
            with self._lock:
                if self._room > 0:
                    self._copies[position], self._room = copy, self._room - len(copy)
        return copy
