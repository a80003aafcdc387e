"""Which pictures are copies of each other, and which look alike.

A picture is compared with its few nearest neighbours only, so cost grows about as the count does.
"""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from mrfpn_jax.data.cache import cached_for_each
from mrfpn_jax.data.class_names import class_key
from mrfpn_jax.data.images import Unreadable, decode, read_header
from mrfpn_jax.data.records import Split
from mrfpn_jax.data.threads import in_threads

_SIDE, _COARSE_SIDE, _NEIGHBOURS, _PAIRS_AT_A_TIME = 32, 4, 4, 4096
# A resized, recompressed copy correlates at over 0.98 with its original. So do different scenes
# from one fixed camera, and only the labels tell those apart.
COPY_CORRELATION = 0.98
_OBJECTS_COMPARED = 500
_GREY_LEVELS = 2  # between thumbnails of the same pixels
_ROUNDING_PIXELS = 1.2  # between the labels of a copy and of its original
_SAME_LAYOUT, _ROUGHLY_THERE = 0.005, 0.05  # in fractions of the image


class Pairs(NamedTuple):
    first: np.ndarray  # positions
    second: np.ndarray
    correlation: np.ndarray


def _thumbnail_of(contents: bytes) -> bytes:
    try:
        shorter = min(read_header(io.BytesIO(contents))[:2])
        grey = cv2.cvtColor(decode(contents, shrink=shorter / (4 * _SIDE))[0], cv2.COLOR_RGB2GRAY)
    except Unreadable:
        return b""
    return cv2.resize(grey, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).tobytes()


def _thumbnail(file: str) -> bytes:
    return _thumbnail_of(Path(file).read_bytes())


def thumbnails(split: Split, positions: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Grey and upright [P, 32, 32], and which of the images could be decoded."""
    found: Sequence[bytes | OSError]
    if split.read_record:
        found = in_threads("Decoding images", lambda n: _thumbnail_of(split.read(n)), positions)
    else:
        files = [split.files[n] for n in positions]
        found = cached_for_each("Decoding images", files, bytes, _thumbnail)
    good = [item if isinstance(item, bytes) else b"" for item in found]
    pixels = np.frombuffer(b"".join(item or bytes(_SIDE**2) for item in good), np.uint8)
    return pixels.reshape(-1, _SIDE, _SIDE), np.array(list(map(bool, good)), bool)


def _standardised(pictures: np.ndarray) -> np.ndarray:
    """Vectors whose dot products are correlations. A blank picture correlates with nothing."""
    vectors = pictures.reshape(len(pictures), _SIDE**2).astype(np.float32)
    vectors -= vectors.mean(1, keepdims=True)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1)


def _in_chunks(count: int) -> list[slice]:
    return [slice(n, n + _PAIRS_AT_A_TIME) for n in range(0, max(count, 1), _PAIRS_AT_A_TIME)]


def _nearest(
    queries: np.ndarray, points: np.ndarray, reach: float, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a query and one of its nearest points."""
    from scipy.spatial import KDTree  # slow to import

    # A tree cannot divide equal points, so it gets no more of them than a query can use.
    rows = np.ascontiguousarray(points).view(f"V{points.itemsize * points.shape[1]}").ravel()
    order = np.argsort(rows, kind="stable")
    kept = np.append(order[:count], order[count:][rows[order[count:]] != rows[order[:-count]]])
    distances, found = KDTree(points[kept], balanced_tree=False).query(
        queries, list(range(1, count + 1)), eps=1, distance_upper_bound=2 * reach, workers=-1
    )
    return np.nonzero(distances <= reach)[0], kept[found[distances <= reach]]


def alike(first: np.ndarray, second: np.ndarray, correlation: float) -> Pairs:
    """Pairs of thumbnails that correlate at least so well, as they are or mirrored."""

    def coarse(pictures: np.ndarray) -> np.ndarray:
        # Block sums keep or shorten distances, so no pair within reach is lost by them.
        block = _SIDE // _COARSE_SIDE
        shape = (-1, _COARSE_SIDE, block, _COARSE_SIDE, block)
        parts = [
            _standardised(pictures[c]).reshape(shape).sum((2, 4)) for c in _in_chunks(len(pictures))
        ]
        return np.concatenate(parts).reshape(-1, _COARSE_SIDE**2) / block

    points, found = coarse(second), []
    for pictures in (first, first[:, :, ::-1]):
        a, b = _nearest(coarse(pictures), points, (2 - 2 * correlation) ** 0.5, _NEIGHBOURS + 1)
        found.append((a, b, _correlations(pictures, second, a, b)))
    a, b, values = map(np.concatenate, zip(*found, strict=True))
    return Pairs(*(column[values >= correlation] for column in (a, b, values)))


def _correlations(
    first: np.ndarray, second: np.ndarray, a: np.ndarray, b: np.ndarray
) -> np.ndarray:
    return np.concatenate(
        [
            np.einsum("ij,ij->i", _standardised(first[a[c]]), _standardised(second[b[c]]))
            for c in _in_chunks(len(a))
        ]
    )


def _layouts(split: Split) -> np.ndarray:
    """[N, 5] each image's count of objects, and their mean box in fractions of the image."""
    image = split.objects.image
    counts = np.bincount(image, minlength=len(split))
    sums = [np.bincount(image, corner, len(split)) for corner in split.objects.boxes.T]
    means = np.stack(sums, 1) / np.maximum(counts, 1)[:, None] / np.tile(split.sizes[:, ::-1], 2)
    return np.column_stack([counts, means])


def _label_gaps(first: Split, a: int, second: Split, b: int) -> np.ndarray:
    """For each object of either image, how far off the other's nearest of its class is.

    In pixels of the smaller image.
    """
    frame, sides = np.minimum(first.sizes[a], second.sizes[b]), []
    for split, position in ((first, a), (second, b)):
        objects = split.objects.of_image(position).where(slice(_OBJECTS_COMPARED))
        names = np.array([class_key(split.classes[label]) for label in objects.labels], str)
        sides.append((objects.boxes * np.tile((frame / split.sizes[position])[::-1], 2), names))
    (boxes, names), (others, other_names) = sides
    gaps = np.where(names[:, None] == other_names, np.abs(boxes[:, None] - others).max(2), np.inf)
    return np.concatenate([gaps.min(axis, initial=np.inf) for axis in (0, 1)])


def labels_agree(first: Split, a: int, second: Split, b: int) -> bool:
    """As those of two people would: both found nothing, or something in the same place."""
    gaps = _label_gaps(first, a, second, b)
    return not len(gaps) or gaps.min() <= _ROUGHLY_THERE * first.sizes[a].max()


def copies(first: Split, second: Split, compare_all: bool) -> dict[int, int]:
    """For each image of `first` that is also in `second`, its position there.

    Equal files always count. Re-saved copies are looked for among images with like labels,
    or with `compare_all` among all.
    """
    place = dict(zip(second.digests.tolist(), range(len(second)), strict=True))
    found = {n: place[key] for n, key in enumerate(first.digests.tolist()) if key in place}
    if first.read_record or second.read_record or len(found) == len(first):
        return found
    layouts = _layouts(first)
    a, b = _nearest(layouts, _layouts(second), _SAME_LAYOUT, _NEIGHBOURS)
    wanted = (layouts[a, 0] > 0) & ~np.isin(a, list(found))
    a, b = a[wanted], b[wanted]
    decoded = [
        np.arange(len(s)) if compare_all else np.unique(n) for s, n in ((first, a), (second, b))
    ]
    ours, theirs = (
        thumbnails(s, n.tolist())[0] for s, n in zip((first, second), decoded, strict=True)
    )
    a, b = np.searchsorted(decoded[0], a), np.searchsorted(decoded[1], b)
    if compare_all:
        pairs = alike(ours, theirs, COPY_CORRELATION)
        a, b = np.append(a, pairs.first), np.append(b, pairs.second)
    close = _correlations(ours, theirs, a, b) >= COPY_CORRELATION
    for i, j in zip(a[close].tolist(), b[close].tolist(), strict=True):
        if (position := int(decoded[0][i])) not in found:
            other = int(decoded[1][j])
            gaps = _label_gaps(first, position, second, other)
            has_same_labels = len(gaps) and gaps.max() <= _ROUNDING_PIXELS
            has_same_pixels = cv2.absdiff(ours[i], theirs[j]).max() <= _GREY_LEVELS
            if has_same_labels or (
                has_same_pixels and labels_agree(first, position, second, other)
            ):
                found[position] = other
    return found
