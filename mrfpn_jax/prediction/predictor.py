"""The detector that `mrfpn_jax.load` returns."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from mrfpn_jax.console import printable, say
from mrfpn_jax.data.augment import fit, place_image
from mrfpn_jax.data.canvases import canvases, choose
from mrfpn_jax.data.images import Unreadable
from mrfpn_jax.data.threads import in_order
from mrfpn_jax.errors import UserError
from mrfpn_jax.evaluation.pasting import pasted
from mrfpn_jax.evaluation.results import Results, joined, on_grid
from mrfpn_jax.hardware import explaining_lack_of_memory
from mrfpn_jax.prediction.detections import Detections
from mrfpn_jax.prediction.inputs import Picture, is_one_picture, pictures
from mrfpn_jax.prediction.program import Program
from mrfpn_jax.prediction.tiles import Window, merged, windows
from mrfpn_jax.prediction.video import read_frame
from mrfpn_jax.trained.model import Trained

_SMALLEST_TILE, _MOST_TILES = 32, 4096
# Several canvases share a group, so it must be large for their batches to fill.
_BATCHES_IN_A_GROUP = 4


class _View(NamedTuple):
    window: Window
    image: np.ndarray  # its canvas
    size: np.ndarray


class _Prepared(NamedTuple):
    picture: Picture
    views: list[_View]  # none, if it could not be read


class Predictor:
    """Finds objects in files, folders, patterns, videos, RGB arrays and PIL images."""

    def __init__(self, model: Trained, batch_size: int | None = None) -> None:
        self.config, self.threshold = model.config, model.threshold
        self.classes: tuple[str, ...] = model.about()["classes"]
        self._program = Program(model, batch_size)
        self._canvases = canvases(model.config.data.image_size)

    def __call__(self, inputs: Any, threshold: float | None = None, tile: int | None = None) -> Any:
        """`Detections` for one picture, and a list of them for anything else.

        `threshold` is the lowest score to keep. `tile` is the side, in the picture's own pixels,
        of the overlapping squares to look through as well.
        """
        found = []
        for one in self.stream(inputs, threshold, tile):
            if one.file and one.frame is not None:  # a video's frames would not fit in memory
                one.picture = partial(read_frame, one.file, one.frame)
            found.append(one)
        if len(found) == 1 and found[0].error and not isinstance(inputs, list | tuple):
            raise UserError(f"Could not read {found[0].file or 'the picture'}: {found[0].error}")
        return found[0] if is_one_picture(inputs) else found

    def stream(
        self, inputs: Any, threshold: float | None = None, tile: int | None = None
    ) -> Iterator[Detections]:
        """One for each picture or frame, in order, with only a few in memory at a time."""
        threshold = self.threshold if threshold is None else threshold
        require_valid(threshold, tile)
        batch = self._program.batch_size
        prepared = in_order(partial(self._prepared, tile=tile), pictures(inputs), 2 * batch)
        groups = _grouped(prepared, 1 if batch == 1 else _BATCHES_IN_A_GROUP * batch)
        with (
            explaining_lack_of_memory("Prediction", "Give a smaller batch size."),
            self._program.devices.reusing_memory(trim=False),
        ):
            # A group is fetched while the device works on the next.
            for current, _ in pairwise(chain(map(self._started, groups), [None])):
                assert current
                group, outputs, places = current
                outputs, place = jax.device_get(outputs), iter(places)
                for item in group:
                    rows = [next(place) for _ in item.views]
                    found = [jax.tree.map(lambda x, r=r: x[r], outputs[b]) for b, r in rows]
                    yield self._detections(item, found, threshold)

    def _prepared(self, picture: Picture, tile: int | None) -> _Prepared:
        try:
            loaded = picture.loaded()
            whole, *tiles = frames = windows(loaded.size(), tile)
            if len(tiles) > _MOST_TILES:
                raise Unreadable(f"it has over {_MOST_TILES:,} tiles of {tile} pixels")
            sizes = np.array([frame.size for frame in frames])
            chosen = [self._canvases[n] for n in choose(sizes, self._canvases)]
            placements = [fit(x.size, y.frame) for x, y in zip(frames, chosen, strict=True)]
            # As in an evaluation, a large JPEG is decoded at a fraction of its size.
            pixels = loaded.pixels(1 if tiles else max(whole.size) / max(placements[0].size))
        except Unreadable as cause:
            return _Prepared(picture._replace(contents=cause), [])
        crops = [pixels, *(pixels[x.top : x.bottom, x.left : x.right] for x in tiles)]
        views = [
            _View(frame, *place_image(crop, placement, canvas.shape))
            for frame, crop, placement, canvas in zip(
                frames, crops, placements, chosen, strict=True
            )
        ]
        return _Prepared(picture, views)

    def _started(
        self, group: list[_Prepared]
    ) -> tuple[list[_Prepared], list[Any], list[tuple[int, int]]]:
        """With the outputs of its batches, and each view's batch and row."""
        views, by_canvas = [view for item in group for view in item.views], defaultdict(list)
        for number, view in enumerate(views):
            by_canvas[view.image.shape].append(number)
        outputs, places, size = list[Any](), [(0, 0)] * len(views), self._program.batch_size
        for numbers in by_canvas.values():
            for batch in (numbers[n : n + size] for n in range(0, len(numbers), size)):
                for row, number in enumerate(batch):
                    places[number] = len(outputs), row
                images, sizes = [views[n].image for n in batch], [views[n].size for n in batch]
                outputs.append(self._program(images, sizes))
        return group, outputs, places

    def _detections(self, item: _Prepared, outputs: list[Any], threshold: float) -> Detections:
        picture, views = item
        source = picture.file, picture.frame
        if not views:
            say(printable(f"Skipping {picture.file or 'a picture'}: {picture.contents!s}"))
            nothing = np.zeros((0, 4)), np.zeros(0), list[str](), np.zeros(0, int), (0, 0)
            return Detections(*nothing, None, *source, error=str(picture.contents))
        size, parts = views[0].window.size, []
        for number, (view, found) in enumerate(zip(views, outputs, strict=True)):
            scale = np.tile((np.array(view.window.size) / view.size)[::-1], 2)
            boxes, scores = on_grid(found.boxes * scale + view.window[:2] * 2, found.scores)
            kept = found.valid & (scores >= threshold) & (found.labels < len(self.classes))
            columns = [np.full(kept.sum(), number), boxes[kept], scores[kept], found.labels[kept]]
            if found.masks is not None:
                patches = zip(found.masks[kept], boxes[kept], strict=True)
                columns.append(np.array([pasted(*patch, size) for patch in patches], object))
            parts.append(Results(*columns))
        found = merged(joined(parts), [view.window for view in views]) if parts[1:] else parts[0]
        names = [self.classes[label] for label in found.labels.tolist()]
        masks = None if found.masks is None else list(found.masks)
        return Detections(
            found.boxes,
            found.scores,
            names,
            found.labels,
            size,
            masks,
            *source,
            None,
            picture.pixels,
        )


def require_valid(threshold: float | None, tile: int | None) -> None:
    if not 0 <= (threshold or 0) <= 1:
        raise UserError(f"The threshold must be from 0 to 1, like 0.5, not {threshold}.")
    if tile is not None and tile < _SMALLEST_TILE:
        raise UserError(f"A tile's side must be {_SMALLEST_TILE} pixels or more, not {tile}.")


def _grouped(items: Iterator[_Prepared], views: int) -> Iterator[list[_Prepared]]:
    group: list[_Prepared] = []
    for item in items:
        group.append(item)
        if sum(len(member.views) or 1 for member in group) >= views:
            yield group
            group = []
    if group:
        yield group
