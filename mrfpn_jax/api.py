"""The commands as Python functions.

Each checks its config before it imports JAX, so that a mistake is answered at once.
"""

import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from mrfpn_jax.config.validation import validated

PathLike = str | os.PathLike[str]


def train(config: ConfigDict, workdir: PathLike) -> dict[str, Any]:
    """Trains, or resumes the run in `workdir`. Returns the contents of its `eval.json`."""
    config = validated(config)
    from mrfpn_jax.commands import train as command

    return command.train(config, workdir)


def evaluate(
    workdir: PathLike,
    overrides: Mapping[str, Any] | None = None,
    checkpoint: str | int = "last",
    output: PathLike | None = None,
) -> dict[str, Any]:
    """Scores a run's "last" or "best" checkpoint, or that of a step.

    `overrides` picks other data or settings, as in `{"data.eval_split": "val"}`.
    """
    from mrfpn_jax.commands import evaluate as command

    return command.evaluate(workdir, overrides or {}, str(checkpoint), output)


def summary(config: ConfigDict, time: bool = False) -> dict[str, Any]:
    """Parameters and FLOPs, whole and by part; with `time`, FPS and the neck's time too."""
    config = validated(config)
    from mrfpn_jax.commands import summary as command

    return command.summary(config, time)
