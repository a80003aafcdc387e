"""Setting images aside for evaluation, where a data set has no split for that."""

import hashlib
import os
from dataclasses import replace

import numpy as np

from mrfpn_jax.data.audit.likeness import alike, thumbnails
from mrfpn_jax.data.findings import Finding
from mrfpn_jax.data.records import Split
from mrfpn_jax.data.sources.listing import folded, stem
from mrfpn_jax.data.split_names import HOLDOUT
from mrfpn_jax.errors import UserError

# From a fixed camera every picture looks like the next, so ever closer likenesses are tried
# until no group swallows the data.
_CORRELATIONS, _LARGEST_GROUP = (0.9, 0.95, 0.98, 0.995, 0.999, 2.0), 0.5


def hold_out(split: Split, share: float) -> tuple[Split, Split]:
    """The part to train on, and about `share` of the images to evaluate on.

    A group of like pictures goes to one side, by a hash of its file names. So the choice is the
    same for every seed, machine and label format, and new images leave it as it was.
    """
    # Roboflow's augmented copies of a picture share the start of their names.
    names = [folded(stem(os.path.basename(file))) for file in split.files]
    origins = [name.partition(".rf.")[0] for name in names]
    groups, correlation = _groups(
        split, [o if o != n else None for o, n in zip(origins, names, strict=True)]
    )
    if groups.max() == 0:
        raise UserError(
            f"{split.name} has only one distinct picture, so none can be held out for evaluation. "
            f"Add images, or to score the training images set both data.train_split and "
            f"data.eval_split to {split.name}."
        )
    if len(set(names)) < len(names):  # frame 1 of many videos
        names = list(map(str, split.image_ids))
    hashes = [hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:8] for name in names]
    lots = np.frombuffer(b"".join(hashes), "<u8") / 2**64
    # The least of several lots would favour large groups, so the first name draws for all.
    order = np.argsort(np.array(names), kind="stable")
    group_lots = lots[order[np.unique(groups[order], return_index=True)[1]]]
    held = _chosen(
        groups, group_lots, share, np.bincount(split.objects.image, minlength=len(split))
    )

    findings = [
        Finding("held_out", split.files[n], split=split.name) for n in np.flatnonzero(held).tolist()
    ]
    if correlation > _CORRELATIONS[0]:
        cause = "its pictures are so alike that only the closest could be kept on one side"
        findings.append(Finding("source", split.name, f"{cause}, so the scores may be too high"))
    return split.keeping(~held), replace(
        split.keeping(held), name=HOLDOUT, findings=tuple(findings)
    )


def _chosen(groups: np.ndarray, lots: np.ndarray, share: float, objects: np.ndarray) -> np.ndarray:
    """The groups whose lots lie below `share`, unless few groups make that far too few or many."""
    order = np.argsort(lots)
    images, labelled = (np.cumsum(np.bincount(groups, w)[order]) for w in (None, objects))
    count = np.searchsorted(lots[order], share)
    least = np.searchsorted(images, share / 2 * len(groups)) + 1
    most = np.searchsorted(images, min(2 * share, (1 + share) / 2) * len(groups), "right")
    # Both sides need objects.
    with_objects, all_objects = np.searchsorted(labelled, (1, labelled[-1])) + 1
    count = min(max(min(max(count, least), most), with_objects), all_objects - 1)
    return np.isin(groups, order[: max(count, 1)])


def _groups(split: Split, origins: list[str | None]) -> tuple[np.ndarray, float]:
    from scipy.sparse import coo_array, csgraph  # slow to import

    first_with: dict[object, int] = {}
    links = [
        (position, first_with.setdefault(key, position))
        for keys in (split.digests.tolist(), origins)
        for position, key in enumerate(keys)
        if key is not None
    ]
    pictures = thumbnails(split, range(len(split)))[0]
    pairs = alike(pictures, pictures, _CORRELATIONS[0])
    for correlation in _CORRELATIONS:
        close = pairs.correlation >= correlation
        edges = np.concatenate([np.transpose(links), [pairs.first[close], pairs.second[close]]], 1)
        graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(len(split),) * 2)
        groups = csgraph.connected_components(graph, directed=False)[1]
        if np.bincount(groups).max() <= _LARGEST_GROUP * len(split):
            break
    return groups, correlation
