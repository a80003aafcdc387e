"""Which images a run trains on, and which it is scored on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from mrfpn_jax.data.audit import likeness
from mrfpn_jax.data.audit.holdout import hold_out
from mrfpn_jax.data.catalog import Catalog
from mrfpn_jax.data.findings import Finding
from mrfpn_jax.data.records import ClassId, Split
from mrfpn_jax.data.split_names import HOLDOUT
from mrfpn_jax.errors import UserError, some_of

# As many pixels as can be decoded in a few seconds.
_QUICK_PIXELS = 2_000_000_000
_NEAR_CORRELATION = 0.97


class Partition(NamedTuple):
    """Both splits have the training split's classes first."""

    train: Split
    eval: Split
    # The audited splits that the two were taken from.
    pools: tuple[Split, Split]


def is_holdout(catalog: Catalog, name: str | None) -> bool:
    return name == HOLDOUT and not catalog.has(HOLDOUT)


def partition(catalog: Catalog, data: ConfigDict, thorough: bool = False) -> Partition:
    """`thorough` looks for near-duplicates however long that takes."""
    evaluation, notes = _evaluation_split(catalog, data)
    for name in (
        [data.train_split] if data.train_split else catalog.usual.to_train_on(data.voc_recipe)
    ):
        whole = catalog.load(name)
        if evaluation is None or set(whole.files).isdisjoint(evaluation.files):
            break
    if evaluation is not None:
        kept, scored = _without_leaks(whole, evaluation, data, thorough)
        if 2 * len(kept) >= len(whole):
            return _numbered(kept, scored, (whole, evaluation))
        cause = f"it holds most of the pictures in {whole.name}"
        if data.eval_split:
            raise UserError(
                f"{evaluation.name} cannot be evaluated on: {cause}. "
                f"Set data.eval_split={HOLDOUT}, or data.train_split too to score training images."
            )
        notes.append(Finding("source", evaluation.name, f"not evaluated on: {cause}"))
    train, held = hold_out(whole, data.holdout)
    return _numbered(train, replace(held, findings=(*held.findings, *notes)), (whole, whole))


def _evaluation_split(catalog: Catalog, data: ConfigDict) -> tuple[Split | None, list[Finding]]:
    """None, if images have to be held out."""
    if data.eval_split:
        return None if is_holdout(catalog, data.eval_split) else catalog.load(data.eval_split), []
    train, name = catalog.usual.pair(data.voc_recipe)
    if name and data.train_split and _lies_within(catalog, name, data.train_split):
        name = catalog.usual.with_role("test")
        name = "" if not name or _lies_within(catalog, name, data.train_split) else name
    if not name or not (train or data.train_split):
        return None, []
    parts = [catalog.audited(part) for part in catalog.parts(name)]
    is_for_server = data.voc_recipe == "07++12" and parts[0].voc_year == 2012
    if is_for_server or any(p.labelled and (len(p) or p.left_out) for p in parts):
        return catalog.load(name), []
    return None, [Finding("source", name, "not evaluated on: it has no labels")]


def _lies_within(catalog: Catalog, inner: str, outer: str) -> bool:
    ours, theirs = (
        {file for part in catalog.parts(names) for file in catalog.as_read(part).files}
        for names in (inner, outer)
    )
    return ours <= theirs


def _without_leaks(
    train: Split, evaluation: Split, data: ConfigDict, thorough: bool
) -> tuple[Split, Split]:
    """The evaluation split stays whole, so that its scores compare with others'."""
    pixels = sum(int(split.sizes.prod(1, np.int64).sum()) for split in (train, evaluation))
    is_quick = pixels <= _QUICK_PIXELS and not (train.read_record or evaluation.read_record)
    copies = likeness.copies(train, evaluation, compare_all=is_quick)
    _require_own_images(train, evaluation, copies)
    is_named = bool(data.train_split and data.eval_split)
    # Whoever names two splits that share files means to score training images.
    if is_named and (2 * len(copies) > len(train) or set(train.files) & set(evaluation.files)):
        seen = sorted(set(copies.values()))
        return train, evaluation.noting(
            Finding("evaluated_on_training", evaluation.files[n]) for n in seen
        )
    leaks = [
        Finding("leaked_image", train.files[n], f"as {evaluation.files[m]}", evaluation.files[m])
        for n, m in sorted(copies.items())
    ]
    train = train.noting(leaks).keeping(~np.isin(np.arange(len(train)), list(copies)))
    if len(train) and (is_quick or thorough):
        evaluation = evaluation.noting(_near_duplicates(evaluation, train))
    return train, evaluation


def _require_own_images(train: Split, evaluation: Split, copies: dict[int, int]) -> None:
    """One file under two unlike sets of labels was found by its name, and is not the one meant."""
    shared = [(n, m) for n, m in copies.items() if train.files[n] == evaluation.files[m]][:100]
    unlike = [
        train.files[n] for n, m in shared if not likeness.labels_agree(train, n, evaluation, m)
    ]
    if 2 * len(unlike) > len(shared):
        raise UserError(
            f"{train.name} and {evaluation.name} have different labels for {some_of(unlike)}. One "
            "of the two seems to lack its own images. Restore them, or set data.images."
        )


def _near_duplicates(evaluation: Split, train: Split) -> list[Finding]:
    scored, trained = (likeness.thumbnails(s, range(len(s)))[0] for s in (evaluation, train))
    pairs = likeness.alike(scored, trained, _NEAR_CORRELATION)
    order = np.argsort(-pairs.correlation, kind="stable")
    closest: dict[int, str] = {}
    for ours, theirs in zip(pairs.first[order].tolist(), pairs.second[order].tolist(), strict=True):
        closest.setdefault(ours, train.files[theirs])
    return [
        Finding("near_duplicate", evaluation.files[n], f"like {file}", file)
        for n, file in closest.items()
    ]


def _numbered(train: Split, evaluation: Split, pools: tuple[Split, Split]) -> Partition:
    if not train.class_counts().any():
        raise UserError(f"The split {train.name} has no objects to learn. Set data.train_split.")
    train = train.with_classes((), None)
    return Partition(train, for_classes(evaluation, train.classes, train.class_ids), pools)


def for_classes(
    split: Split, classes: tuple[str, ...], ids: Sequence[ClassId | None] | None
) -> Split:
    """A split to evaluate on, numbered like a model's `classes`."""
    numbered = split.with_classes(classes, ids)
    if split.classes and len(numbered.classes) == len(classes) + len(split.classes):
        raise UserError(
            f"Classes are matched by name, and {split.name} ({some_of(split.classes)}) shares none "
            f"with the model ({some_of(classes)}). Pick other data, or rename its classes."
        )
    respelled = sorted(set(split.classes) - set(numbered.classes))
    return numbered.noting(
        Finding("similar_classes", name, "the model spells it otherwise") for name in respelled
    )
