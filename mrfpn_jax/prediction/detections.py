"""What a model found in one picture."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from mrfpn_jax.data.masks import Rle, to_pixels
from mrfpn_jax.prediction.drawing import drawn


@dataclass(eq=False)
class Detections:
    """The best first, in the pixels of the upright picture."""

    boxes: np.ndarray  # [N, 4] x0, y0, x1, y1
    scores: np.ndarray  # [N]
    labels: list[str]
    class_indices: np.ndarray  # [N] positions in the detector's `classes`
    size: tuple[int, int]  # the picture's height and width
    rles: Sequence[Rle] | None = field(default=None, repr=False)  # the masks, as COCO encodes them
    file: str | None = None
    frame: int | None = None  # of a video
    error: str | None = None  # why the file could not be read
    picture: Callable[[], np.ndarray] | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    @cached_property
    def masks(self) -> np.ndarray | None:
        """[N, H, W] bool, or None for a model that finds only boxes."""
        if self.rles is None:
            return None
        return np.array(list(map(to_pixels, self.rles)), bool).reshape(len(self), *self.size)

    def draw(self) -> Image.Image:
        """A copy of the picture with the detections on it."""
        if self.picture is None:
            raise ValueError(f"{self.file} could not be read: {self.error}")
        captions = [f"{x} {score:.2f}" for x, score in zip(self.labels, self.scores, strict=True)]
        return drawn(self.picture(), self.boxes, self.class_indices, captions, self.rles)

    def as_json(self) -> list[dict[str, Any]]:
        """Its entries in `predictions.json`."""
        place = {"file": self.file} | ({} if self.frame is None else {"frame": self.frame})
        return [
            {**place, "label": self.labels[n], "score": self.scores[n].item(), "box": box}
            | ({} if self.rles is None else {"segmentation": self.rles[n]})
            for n, box in enumerate(self.boxes.tolist())
        ]

    def _repr_jpeg_(self) -> bytes | None:
        if self.picture is None:
            return None
        self.draw().save(contents := io.BytesIO(), "JPEG", quality=90)
        return contents.getvalue()
