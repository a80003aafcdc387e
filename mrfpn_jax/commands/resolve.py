"""From a config and its data to a run in which every value is known."""

import copy
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from mrfpn_jax.config.derived import derive_length, derive_schedule
from mrfpn_jax.config.keys import fill_unset, flatten
from mrfpn_jax.console import say
from mrfpn_jax.data.catalog import Catalog, source_names
from mrfpn_jax.data.records import Split
from mrfpn_jax.errors import UserError, some_of
from mrfpn_jax.runs import FREE_KEYS, Run, Workdir
from mrfpn_jax.weights.names import weights_name

_OBJECT_PADDING_STEP = 8


class Splits(NamedTuple):
    train: Split
    eval: Split


def load_splits(config: ConfigDict) -> Splits:
    """Both splits, with the training split's classes first."""
    data = config.data
    catalog = Catalog(data.source, data.tfds_dir)
    candidates = [data.train_split] if data.train_split else catalog.train_splits(data.voc_recipe)
    evaluation = catalog.load(data.eval_split or catalog.default_eval_split(data.voc_recipe))
    for name in candidates:
        train = catalog.load(name)
        if not (shared := len(set(train.files) & set(evaluation.files))):
            break
    else:
        overlap = f"{shared:,} of the images in {evaluation.name} are also in {train.name}"
        if unset := [f"data.{key}" for key in ("train_split", "eval_split") if not data[key]]:
            raise UserError(
                f"{overlap}, which would inflate its scores. Set {' and '.join(unset)}."
            )
        say(f"Note: {overlap}, so its scores will be too high.")
    if not train.objects.trainable.any():
        raise UserError(f"The split {train.name} has no objects to learn. Set data.train_split.")
    train = train.with_classes((), None)
    return Splits(train, for_classes(evaluation, train.classes, train.class_ids))


def for_classes(
    split: Split, classes: tuple[str, ...], ids: tuple[int | None, ...] | None
) -> Split:
    """A split to evaluate on, numbered like a model's `classes`."""
    if split.classes and not set(split.classes) & set(classes):
        raise UserError(
            f"Classes are matched by name, and {split.name} ({some_of(split.classes)}) shares none "
            f"with the model ({some_of(classes)}). Pick other data, or rename its classes."
        )
    split = split.with_classes(classes, ids)
    if unknown := [split.classes[n] for n in np.unique(split.objects.labels) if n >= len(classes)]:
        say(f"Note: the model has no class for {some_of(unknown)} in {split.name}; each scores 0.")
    return split


def resolve_run(config: ConfigDict, splits: Splits, workdir: Workdir, stored: Run | None) -> Run:
    """The run that `config` asks for. Refuses if `workdir` holds another."""
    from mrfpn_jax.weights import timm  # imports JAX

    config, train = copy.deepcopy(config), splits.train
    unset = tuple(key for key, value in flatten(config).items() if value is None)
    sources = source_names(config.data.source)
    config.data.source = sources[0] if len(sources) == 1 else sources
    if config.data.tfds_dir and "://" not in config.data.tfds_dir:
        config.data.tfds_dir = str(Path(config.data.tfds_dir).expanduser().resolve())
    config.model.pretrained = weights_name(config.model)

    most_objects = int(np.bincount(train.objects.image[train.objects.trainable]).max())
    from_data = {
        "data.train_split": train.name,
        "data.eval_split": splits.eval.name,
        "data.max_objects": -(-most_objects // _OBJECT_PADDING_STEP) * _OBJECT_PADDING_STEP,
        "model.num_classes": len(train.classes),
    }
    fill_unset(config, from_data)
    for key, needed in (
        ("data.max_objects", most_objects),
        ("model.num_classes", len(train.classes)),
    ):
        if config[key] < needed:
            raise UserError(
                f"{key} is {config[key]}, but {train.name} needs {needed}. Leave it unset."
            )

    derive_length(config, len(train))
    if stored and stored.config.train.steps == config.train.steps:
        # A run keeps its derived values, even if a later release would derive others.
        fill_unset(
            config, {key: stored.config[key] for key in stored.derived if key not in FREE_KEYS}
        )
    derive_schedule(config, len(train))
    if stored:
        fill_unset(config, {key: stored.config[key] for key in timm.CONVENTIONS})
    else:
        fill_unset(config, timm.conventions(config.model))

    fingerprints = {use: split.fingerprint() for use, split in splits._asdict().items()}
    run = Run(config, unset, train.classes, train.class_ids or (), fingerprints)
    if stored and (differences := stored.differences(run)):
        raise UserError(
            f"{workdir.path} holds a different run:\n  " + "\n  ".join(differences) + "\n"
            "Pick another --workdir, or use the same settings to resume it."
        )
    return run
