"""The commands as Python functions.

Each checks its config before it imports JAX, so that a mistake is answered at once.
"""

import copy
import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from mrfpn_jax.config.loading import get_config
from mrfpn_jax.config.validation import validated

PathLike = str | os.PathLike[str]
DATA_CONFIG = "mrfpn_d0"  # for the commands that need no model of the user's


def train(
    config: ConfigDict, workdir: PathLike, profile: bool = False, extend: bool = False
) -> dict[str, Any]:
    """Trains, or resumes the run in `workdir`. Returns the contents of its `eval.json`.

    `profile` also writes a trace of a few steps to its `profile` folder. `extend` lets a finished
    run go on to the larger `train.steps` or `train.epochs` of `config`.
    """
    config = validated(config)
    from mrfpn_jax.commands import train as command

    return command.train(config, workdir, profile, extend)


def evaluate(
    workdir: PathLike,
    overrides: Mapping[str, Any] | None = None,
    checkpoint: str | int = "last",
    output: PathLike | None = None,
    config: ConfigDict | None = None,
    profile: bool = False,
) -> dict[str, Any]:
    """Scores a run's "last" or "best" checkpoint, or that of a step.

    `overrides` picks other data or settings, as in `{"data.eval_split": "val"}`. A run with a
    neck of your own needs its `config` again, for that module alone.
    """
    from mrfpn_jax.commands import evaluate as command

    return command.evaluate(workdir, overrides or {}, str(checkpoint), output, config, profile)


def inspect(source: PathLike, output: PathLike, config: ConfigDict | None = None) -> dict[str, Any]:
    """Audits a data set in full, and writes the report. Returns the contents of `audit.json`.

    `config` gives the other `data.*` settings and the model; by default it is `mrfpn_d0`.
    """
    config = _for_source(source, config)
    from mrfpn_jax.commands import inspect as command

    return command.inspect(config, output)


def score(
    truth: PathLike, detections: PathLike, config: ConfigDict | None = None
) -> dict[str, Any]:
    """Scores COCO-format results against a COCO file or any other source.

    `config` gives `data.eval_split`, `data.images`, `eval.scorer` and `eval.voc_metric`.
    """
    config = _for_source(truth, config)
    from mrfpn_jax.commands import score as command

    return command.score(config, os.fspath(detections))


def _for_source(source: PathLike, config: ConfigDict | None) -> ConfigDict:
    config = get_config(DATA_CONFIG) if config is None else copy.deepcopy(config)
    config.data.source = source
    return validated(config)


def summary(config: ConfigDict, time: bool = False) -> dict[str, Any]:
    """Parameters and FLOPs, whole and by part; with `time`, FPS and the neck's time too."""
    config = validated(config)
    from mrfpn_jax.commands import summary as command

    return command.summary(config, time)
