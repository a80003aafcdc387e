"""`score`: anyone's COCO-format results against any labelled data."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from mrfpn_jax.config.parts import scored_on
from mrfpn_jax.console import say
from mrfpn_jax.data.audit.holdout import hold_out
from mrfpn_jax.data.audit.objects import check_labels, check_scorable
from mrfpn_jax.data.catalog import Catalog
from mrfpn_jax.data.findings import REPAIRED, grouped, require_usable
from mrfpn_jax.data.joining import join
from mrfpn_jax.data.partition import is_holdout
from mrfpn_jax.data.records import NO_MASK, Split
from mrfpn_jax.data.sources import coco
from mrfpn_jax.data.split_names import HOLDOUT
from mrfpn_jax.errors import UserError
from mrfpn_jax.evaluation.results_file import read_detections, to_results
from mrfpn_jax.evaluation.scores import scores


def score(config: ConfigDict, file: str) -> dict[str, Any]:
    if not os.path.isfile(file := os.path.expanduser(file)):
        raise UserError(f"{file} is not a file. Run it as: score TRUTH DETECTIONS.json")
    split = _truth(config.data)
    require_usable(split.findings)
    if not split.labelled:
        raise UserError(f"{split.name} has no labels to score against.")
    for group in grouped(split.findings):
        if group.action == REPAIRED:
            say(group.line(examples=2))
    detections, as_proposals = read_detections(file), scored_on(config) == "proposals"
    for found in detections if as_proposals else ():
        found.category_id = next(key for key in split.class_ids or () if key is not None)
    results = to_results(detections, split, file)
    if results.masks is not None and (split.objects.masks == NO_MASK).all():
        say(f"Note: {split.name} has no masks, so only the boxes are scored.")
        results = results._replace(masks=None)
    if 0 < 2 * (covered := len(np.unique(results.image))) < len(split):
        say(
            f"Note: only {covered:,} of the {len(split):,} images have detections. If they are a "
            f"run's held-out images, add --config.data.eval_split={HOLDOUT}."
        )
    about = {"split": split.name, "images": len(split), "detections": len(results.image)}
    return about | scores(results, split, config.eval, as_proposals)


def _truth(data: ConfigDict) -> Split:
    """A COCO file as it stands, like pycocotools. Any other source as training reads it."""
    path = Path(data.source).expanduser() if isinstance(data.source, str) else Path()
    if path.suffix.lower() == ".json" and path.is_file() and not data.eval_split:
        return check_scorable(coco.as_labelled(str(path.resolve()), path.stem))
    catalog = Catalog.of(data)
    if is_holdout(catalog, data.eval_split):
        whole = catalog.training_split(data)
        held = hold_out(whole, data.holdout)[1]
        return replace(held, findings=whole.findings).with_classes((), None)
    name = data.eval_split or catalog.usual.to_score(data.voc_recipe)
    parts = {part: catalog.as_read(part) for part in catalog.parts(name)}
    if all(_has_only_labels(part) for part in parts.values()):
        split = join(name, {key: check_labels(part) for key, part in parts.items()})
    else:
        split = catalog.load(name)
    if split.class_ids is not None:
        return split
    # Sources that disagree on their ids get those of the training split, as in a run.
    train = catalog.training_split(data).with_classes((), None)
    return split.with_classes(train.classes, train.class_ids)


def _has_only_labels(split: Split) -> bool:
    """Labels that state their images' sizes can be scored against without the images."""
    return bool(split.sizes.all()) and not any(map(os.path.exists, split.files))
