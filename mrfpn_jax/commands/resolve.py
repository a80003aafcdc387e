"""From a config and its data to a run in which every value is known."""

import copy
from dataclasses import replace
from typing import NamedTuple

from ml_collections import ConfigDict

from mrfpn_jax.config.derived import (
    derive_length,
    derive_schedule,
    detections_for,
    smallest_object_side,
)
from mrfpn_jax.config.keys import assign, fill_unset, flatten
from mrfpn_jax.config.parts import scored_on
from mrfpn_jax.console import say
from mrfpn_jax.data.audit import fit
from mrfpn_jax.data.audit.outlines import fit_for_masks, lacking_masks
from mrfpn_jax.data.audit.pictures import LOST
from mrfpn_jax.data.catalog import Catalog
from mrfpn_jax.data.findings import Finding, tell
from mrfpn_jax.data.partition import Partition, for_classes, partition
from mrfpn_jax.data.records import Split
from mrfpn_jax.data.roster import read_rosters
from mrfpn_jax.data.sources import tfds
from mrfpn_jax.data.sources.formats import absolute_names
from mrfpn_jax.errors import UserError
from mrfpn_jax.runs import FREE_KEYS, Run, Workdir
from mrfpn_jax.trained.model import Trained
from mrfpn_jax.trained.opening import source_name
from mrfpn_jax.trained.transfer import inherit_conventions
from mrfpn_jax.weights.names import weights_name

_OBJECT_PADDING_STEP = 8


class RunData(NamedTuple):
    """Both splits have the training split's classes first."""

    train: Split
    eval: Split
    findings: list[Finding]
    fingerprints: dict[str, str]


def load_data(config: ConfigDict, workdir: Workdir, stored: Run | None) -> RunData:
    names = absolute_names(config.data.source)
    # Before anyone is told to download it.
    if scored_on(config) == "masks" and all(name.startswith(tfds.PREFIX) for name in names):
        raise lacking_masks("+".join(names))
    catalog = Catalog.of(config.data)
    splits = partition(catalog, config.data)
    findings = [*catalog.findings(splits.pools), *partition_findings(splits, config)]
    fingerprints = {"train": splits.train.fingerprint(), "eval": splits.eval.fingerprint()}
    if stored and fingerprints != stored.fingerprints:
        rosters = read_rosters(workdir.roster_file)
        train, evaluation = (
            r.taken_from(pool) for r, pool in zip(rosters, splits.pools, strict=True)
        )
        if train and evaluation:
            say("Note: image files have changed since this run began. It keeps to its own list.")
            tell(finding for finding in findings if finding.kind in LOST)
            train = train.with_classes(stored.classes, stored.class_ids)
            evaluation = for_classes(
                replace(evaluation, name=splits.eval.name), train.classes, train.class_ids
            )
            return RunData(train, evaluation, findings, stored.fingerprints)
    return RunData(splits.train, splits.eval, findings, fingerprints)


def partition_findings(splits: Partition, config: ConfigDict) -> list[Finding]:
    train, evaluation, _ = splits
    cap, told = config.eval.max_detections, set(train.findings)
    return [
        *train.findings,
        *(finding for finding in evaluation.findings if finding not in told),
        *fit.absent_classes(train, evaluation),
        *fit.small_objects(train, config.data.image_size, smallest_object_side(config)),
        *(fit.too_full(evaluation, cap) if cap else ()),
        *(fit_for_masks(train, evaluation) if scored_on(config) == "masks" else ()),
    ]


def resolve_run(
    config: ConfigDict,
    data: RunData,
    workdir: Workdir,
    stored: Run | None,
    extend: bool = False,
    source: Trained | None = None,
) -> Run:
    """The run that `config` asks for. Refuses if `workdir` holds another.

    `source` is what `model.init_from` names, for a run that has not started.
    """
    # These import JAX.
    from mrfpn_jax.commands.neck_probe import probe_neck
    from mrfpn_jax.weights import timm

    config, train = copy.deepcopy(config), data.train
    unset = tuple(key for key, value in flatten(config).items() if value is None)
    for key in ("data.source", "data.images"):
        if names := absolute_names(config[key]):
            assign(config, key, names[0] if len(names) == 1 else names)
    if config.data.tfds_dir:
        config.data.tfds_dir = str(tfds.data_folder(config.data.tfds_dir))
    config.model.pretrained = weights_name(config.model)

    if config.model.init_from:
        config.model.init_from = source_name(config.model.init_from)
        if origin := source or stored:
            inherit_conventions(config, origin.config)

    most_objects = train.objects.most_in_an_image()
    from_data = {
        "data.train_split": train.name,
        "data.eval_split": data.eval.name,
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
    if extend:
        config.train.extended_from = _earlier_ends(config.train.steps, workdir, stored)
    if stored and (extend or stored.config.train.steps == config.train.steps):
        # A run keeps its derived values, even if a later release would derive others.
        fill_unset(
            config, {key: stored.config[key] for key in stored.derived if key not in FREE_KEYS}
        )
    derive_schedule(config, len(train))
    fullest = max(most_objects, data.eval.objects.most_in_an_image())
    fill_unset(config, {"eval.max_detections": detections_for(fullest)})
    if stored:
        fill_unset(
            config,
            {key: stored.config[key] for key in timm.default_conventions(config.model.backbone)},
        )
    elif not source:
        fill_unset(config, timm.conventions(config.model))

    class_ids = tuple(train.class_ids or ())
    run = Run(config, unset, train.classes, class_ids, data.fingerprints, probe_neck(config))
    workdir.require_no_other(run)
    return run


def _earlier_ends(steps: int, workdir: Workdir, stored: Run | None) -> tuple[int, ...]:
    """The `train.extended_from` of the stored run, once it is extended to `steps`."""
    if not stored:
        raise UserError(f"{workdir.path} holds no run to extend. Check --workdir.")
    *earlier, end = stored.ends()
    if earlier and steps == end:  # the same command again
        return tuple(earlier)
    if steps <= end:
        raise UserError(
            f"The run has {end:,} steps, and this command asks for {steps:,}. To extend it, give "
            "its new whole length in --config.train.steps or --config.train.epochs."
        )
    if workdir.last_report().get("step") != end:
        raise UserError(f"Finish the run's {end:,} steps first: mrfpn --workdir={workdir.path}")
    return stored.ends()
