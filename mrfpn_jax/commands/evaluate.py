"""`eval`: scores a stored checkpoint, on the run's data or on other data."""

import copy
import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from ml_collections import ConfigDict

from mrfpn_jax.config.derived import detections_for
from mrfpn_jax.config.keys import flatten, override
from mrfpn_jax.config.validation import validated
from mrfpn_jax.console import say
from mrfpn_jax.data.audit import fit
from mrfpn_jax.data.audit.holdout import hold_out
from mrfpn_jax.data.catalog import Catalog
from mrfpn_jax.data.findings import Finding, tell
from mrfpn_jax.data.partition import for_classes, is_holdout
from mrfpn_jax.data.records import Split
from mrfpn_jax.data.roster import Roster, read_rosters
from mrfpn_jax.data.split_names import HOLDOUT
from mrfpn_jax.errors import UserError
from mrfpn_jax.files import AnyPath, storage_errors, storage_path
from mrfpn_jax.hosts.group import Hosts
from mrfpn_jax.hosts.joining import joined
from mrfpn_jax.runs import FREE_KEYS, Run, Workdir, shared_facts
from mrfpn_jax.weights.names import weights_name

if TYPE_CHECKING:
    from mrfpn_jax.evaluation.evaluator import Evaluator


def evaluate(
    path: str | os.PathLike[str],
    overrides: Mapping[str, Any],
    checkpoint: str,
    output: str | os.PathLike[str] | None,
    trained_with: ConfigDict | None,
    profile: bool,
) -> dict[str, Any]:
    workdir = Workdir(path)
    run = workdir.read()
    config = copy.deepcopy(run.config)
    if trained_with:
        config.model.neck.module = trained_with.model.neck.module
    override(config, overrides)
    if "data.source" in overrides and "data.images" not in overrides:
        config.data.images = None  # they are those of the run's own data
    config = validated(config)
    config.model.pretrained = weights_name(config.model)
    for key in overrides.keys() - FREE_KEYS:
        if not key.startswith(("data.", "eval.")) and config[key] != run.config[key]:
            raise UserError(
                f"{key} is fixed by the run, at {run.config[key]}. "
                "eval can change data.*, eval.* and train.precision."
            )
    folder = storage_path(output, "--output") if output else None
    if folder and (folder / workdir.config_file.name).exists():
        raise UserError(
            f"{output} holds a run, whose results would be overwritten. Pick another --output."
        )
    with joined(config.train.stall_seconds) as hosts:
        with hosts.together():
            split, seen = _audited_split(workdir, run, config, overrides)
            # JAX and its libraries take seconds to import, so mistakes in the data come first.
            from mrfpn_jax.profiling import trace_folder
            from mrfpn_jax.training.checkpoints import read_chosen

            evaluator, shapes = _evaluator(workdir, run, config, split, hosts)
        if hosts.count > 1:
            hosts.require_same(shared_facts(config, {"eval": split}))
        weights = "ema" if config.train.ema_decay else "model"
        with hosts.together(), storage_errors(workdir.path):
            like = {weights: shapes}
            saved = read_chosen(workdir.checkpoints, checkpoint, like) if hosts.is_lead else None
        variables = hosts.copy_from_lead(saved.parts[weights] if saved else None, shapes)
        traces = trace_folder(folder or workdir.path) if profile and hosts.is_lead else None
        results, readable = evaluator.detect(variables, traces)

        def score_and_write() -> dict[str, Any]:
            assert saved
            report = evaluator.score(results, readable, saved.step, weights, len(seen))
            chosen = folder or _default_folder(workdir, run, config, split, saved.step)
            with storage_errors(chosen):
                evaluator.write(results, report, chosen)
            say(f"Results are in {chosen}")
            return report

        return hosts.on_lead(score_and_write)


def _audited_split(
    workdir: Workdir, run: Run, config: ConfigDict, overrides: Mapping[str, Any]
) -> tuple[Split, list[int]]:
    """With the positions of the images that were trained on. Fits `eval.max_detections` to it."""
    trained, evaluated = read_rosters(workdir.roster_file)
    split = for_classes(_load_split(config, run, overrides, evaluated), run.classes, run.class_ids)
    if "eval.max_detections" in {*run.derived} - {*overrides} or not config.eval.max_detections:
        needed = detections_for(split.objects.most_in_an_image())
        config.eval.max_detections = max(run.config.eval.max_detections, needed)
    seen = trained.found_in(split)
    tell(_findings(split, seen, len(run.classes), config.eval.max_detections))
    return split, seen


def _evaluator(
    workdir: Workdir, run: Run, config: ConfigDict, split: Split, hosts: Hosts
) -> tuple["Evaluator", Any]:
    """With the shapes of its variables."""
    from mrfpn_jax.commands.neck_probe import probe_neck
    from mrfpn_jax.devices import Devices
    from mrfpn_jax.evaluation.evaluator import Evaluator
    from mrfpn_jax.models.build import build_detector
    from mrfpn_jax.models.variables import variable_shapes

    devices = Devices(config.train.precision)
    say(f"Devices: {devices}")
    if changes := run.neck_differences(probe_neck(config)):
        raise UserError(f"{workdir.path} was trained with another neck:\n  {changes[0]}")
    detector = build_detector(config, devices.dtype)
    evaluator = Evaluator(detector, len(run.classes), split, config, devices, hosts)
    return evaluator, variable_shapes(detector)


def _findings(split: Split, seen: list[int], class_count: int, cap: int) -> list[Finding]:
    unknown = np.flatnonzero(split.class_counts()[class_count:]) + class_count
    return [
        *split.findings,
        *(Finding("evaluated_on_training", split.files[n], split=split.name) for n in seen),
        *(Finding("class_not_trained", split.classes[label]) for label in unknown),
        *fit.too_full(split, cap),
    ]


def _load_split(
    config: ConfigDict, run: Run, overrides: Mapping[str, Any], evaluated: Roster
) -> Split:
    data = config.data
    catalog, name = Catalog.of(data), data.eval_split
    if (
        is_holdout(catalog, name)
        and run.config.data.eval_split == HOLDOUT
        and catalog.has(data.train_split)
    ):
        # The run's own images, even if the data has since been moved or added to.
        whole = catalog.load(data.train_split)
        if "data.source" not in overrides or evaluated.found_in(whole):
            own = set(evaluated.ids)
            if len(held := whole.keeping(np.array([key in own for key in whole.image_ids]))):
                return replace(held, name=HOLDOUT)
    is_other_data = bool(overrides.keys() & {"data.source", "data.voc_recipe"})
    # Other data keeps the run's split only if that was chosen by hand, and exists there.
    if is_other_data and "data.eval_split" not in overrides:
        name = name if "data.eval_split" not in run.derived and catalog.has(name) else None
    if is_holdout(catalog, name):
        whole = catalog.load(catalog.usual.to_train_on(data.voc_recipe)[0])
        return hold_out(whole, data.holdout)[1]
    return catalog.load(name or catalog.usual.to_score(data.voc_recipe))


def _default_folder(
    workdir: Workdir, run: Run, config: ConfigDict, split: Split, step: int
) -> AnyPath:
    """The workdir for the run's own final evaluation, and a folder of its own for any other."""

    def identity(config: ConfigDict, labels: str) -> str:
        values = {key: value for key, value in flatten(config).items() if key not in FREE_KEYS}
        text = json.dumps([values, labels, config.train.precision], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:8]

    this = identity(config, split.fingerprint())
    if step == config.train.steps and this == identity(run.config, run.fingerprints["eval"]):
        return workdir.path
    return workdir.path / "evaluations" / f"step{step}-{this}"
