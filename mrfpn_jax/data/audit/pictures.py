"""Checks of a split's image files against its labels."""

from dataclasses import replace

import numpy as np

from mrfpn_jax.data.findings import Finding
from mrfpn_jax.data.orientation import UPRIGHT, is_sideways, turn_sizes
from mrfpn_jax.data.probes import Probes, probe
from mrfpn_jax.data.records import Split

LOST = ("missing_image", "unreadable_image")
# More lost images than this point to a wrong folder or a broken copy, not to stray files.
_MAY_BE_LOST, _ALWAYS_FEW = 0.1, 3
_BORDER_SLACK = 2


def check_pictures(split: Split) -> Split:
    """Leaves out the images that cannot be read, and settles each one's size and rotation."""
    probes = probe(split.files)
    findings = [Finding(kind, split.files[n], why) for n, (kind, why) in probes.faults.items()]
    lost = [finding for finding in findings if finding.kind in LOST]
    if lost and (
        len(lost) == len(split) or len(lost) > max(_ALWAYS_FEW, _MAY_BE_LOST * len(split))
    ):
        findings = [finding for finding in findings if finding.kind not in LOST]
        findings += [Finding("many_images_lost", f.where, f.detail or "missing") for f in lost]
    readable = probes.sizes[:, 0] > 0
    split = _settle_frames(split.noting(findings), probes, readable)
    return replace(split, digests=probes.digests).keeping(readable)


def _settle_frames(split: Split, probes: Probes, readable: np.ndarray) -> Split:
    """Labels are for the upright picture, unless their size shows that they are not."""
    stored, rotated = probes.sizes, probes.orientations != UPRIGHT
    upright = turn_sizes(stored, probes.orientations)
    sizes = np.where(split.sizes.all(1, keepdims=True), split.sizes, upright)
    telling = is_sideways(probes.orientations) & (stored[:, 0] != stored[:, 1])
    as_upright, as_stored = (sizes == upright).all(1), telling & (sizes == stored).all(1)
    wrong = readable & ~as_upright & ~as_stored

    # Converters often copy the size from the file's header, whatever the labels were drawn on.
    fits_stored, fits_upright = (_boxes_fit(split, frame) for frame in (stored, upright))
    misstated = as_stored & fits_upright & ~fits_stored
    if misstated.any() and not (as_stored & fits_stored & ~fits_upright).any():
        misstated = as_stored
    as_stored = as_stored & ~misstated
    sizes = np.where(misstated[:, None], upright, sizes)

    # The size says nothing of the other rotated photos, so they follow those where it does.
    silent, unclear = rotated & ~telling & ~wrong, np.zeros(len(split), bool)
    if as_stored.any() and (telling & ~as_stored & ~wrong).any():
        unclear = silent
    elif as_stored.any():
        as_stored = as_stored | silent

    def size_of(frame: np.ndarray) -> str:
        return f"{frame[1]}x{frame[0]}"

    findings = [
        Finding(
            "wrong_size", split.files[n], f"{size_of(upright[n])}, labelled as {size_of(sizes[n])}"
        )
        for n in np.flatnonzero(wrong).tolist()
    ]
    for kind, concerned in (
        ("unclear_rotation", unclear),
        ("size_as_stored", misstated),
        ("labelled_as_stored", as_stored),
        ("rotated_image", rotated & as_upright & ~as_stored & ~unclear),
    ):
        findings += [Finding(kind, split.files[n]) for n in np.flatnonzero(concerned).tolist()]
    turns = np.where(as_stored, probes.orientations, UPRIGHT).astype(np.int8)
    return replace(split, sizes=sizes, turns=turns).noting(findings)


def _boxes_fit(split: Split, sizes: np.ndarray) -> np.ndarray:
    image, boxes = split.objects.image, split.objects.boxes
    over = (boxes[:, 2] > sizes[image, 1] + _BORDER_SLACK) | (
        boxes[:, 3] > sizes[image, 0] + _BORDER_SLACK
    )
    return np.bincount(image[over], minlength=len(split)) == 0
