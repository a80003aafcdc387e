"""The audit as one HTML page."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mrfpn_jax.data.findings import Group
from mrfpn_jax.files import common_folder
from mrfpn_jax.inspection.pictures import Picture, Thumbnails
from mrfpn_jax.pages import render_page

_WITH_PICTURES, _LISTED = 6, 200
_BINS_IN_AN_OCTAVE = 3


class Bin(NamedTuple):
    start: float
    objects: int
    too_small: bool


def size_bins(sides: np.ndarray, smallest: float) -> list[Bin]:
    """On a log scale, with an edge at the `smallest` side that the model suits."""
    steps = np.floor(_BINS_IN_AN_OCTAVE * np.log2(np.maximum(sides, 1) / smallest)).astype(int)
    first = steps.min(initial=-1)
    return [
        Bin(smallest * 2 ** (step / _BINS_IN_AN_OCTAVE), count, step < 0)
        for step, count in enumerate(np.bincount(steps - first).tolist(), first)
    ]


def render(
    report: dict[str, Any],
    groups: Sequence[Group],
    thumbnails: Thumbnails,
    bins: Sequence[Bin],
    batches: Sequence[Sequence[Picture]],
) -> bytes:
    examples = [
        [
            (finding, pictures)
            for finding in group.findings[:_WITH_PICTURES]
            if (pictures := thumbnails.of(finding))
        ]
        for group in groups
    ]
    # File names are listed without the folder that all of them share.
    folder = common_folder(f"{name}/" if os.path.isdir(name) else name for name in report["source"])
    return render_page(
        "audit.html",
        report=report,
        groups=zip(groups, examples, strict=True),
        listed=_LISTED,
        folder=folder if len(folder) > 1 else "",
        bins=bins,
        batches=batches,
    )
