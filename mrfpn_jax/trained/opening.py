"""From a run, an export, a Hugging Face id or a peer's checkpoint to a `Trained`."""

import copy
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mrfpn_jax.config.keys import override
from mrfpn_jax.config.parts import NECKS
from mrfpn_jax.config.validation import validated
from mrfpn_jax.errors import UserError
from mrfpn_jax.files import in_bucket
from mrfpn_jax.runs import FREE_KEYS, Workdir, is_same_neck
from mrfpn_jax.trained.model import DEFAULT_THRESHOLD, Trained
from mrfpn_jax.trained.safetensors_file import read_export

HUB_FILE = "model.safetensors"
_HUB_PREFIX = "hf://"
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt")


def is_run(source: str | os.PathLike[str]) -> bool:
    """Also for a folder that is not there, which is then reported as a missing run."""
    if in_bucket(source):
        return True
    path = Path(source).expanduser()
    if path.is_dir():
        return (path / "checkpoints").exists() or not (path / HUB_FILE).exists()
    return not (path.exists() or _hub_id(source) or path.suffix in _FILE_SUFFIXES)


def _hub_id(source: str | os.PathLike[str]) -> str | None:
    """A mistyped `runs/name` is not one, or a private name would be sent to the Hub."""
    if not isinstance(source, str) or source.endswith(_FILE_SUFFIXES):
        return None
    if source.startswith(_HUB_PREFIX):
        return source.removeprefix(_HUB_PREFIX)
    found = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", source)
    return source if found and found[1] != "runs" and not os.path.exists(found[1]) else None


def source_name(source: str) -> str:
    """The same from any working directory."""
    is_remote = in_bucket(source) or _hub_id(source)
    return source if is_remote else str(Path(source).expanduser().resolve())


def open_trained(source: str | os.PathLike[str], checkpoint: str = "last") -> Trained:
    if is_run(source):
        return _from_run(Workdir(source), checkpoint)
    if checkpoint != "last":
        raise UserError(f"{source} is not a run, so it has no checkpoint {checkpoint}.")
    if repository := _hub_id(source):
        from mrfpn_jax.weights.hub import download

        file = download(repository, HUB_FILE, "Give a run, an export or a checkpoint that exists.")
    else:
        file = Path(source).expanduser()
        file = file / HUB_FILE if file.is_dir() else file
    if not file.is_file():
        raise UserError(f"{file} does not exist.")
    if file.suffix == ".safetensors" and (model := read_export(file)):
        return model
    from mrfpn_jax.trained.peers import import_checkpoint

    return import_checkpoint(file)


def _from_run(workdir: Workdir, checkpoint: str) -> Trained:
    run = workdir.read()
    from mrfpn_jax.devices import configure_jax
    from mrfpn_jax.training.checkpoints import read_chosen

    configure_jax()  # Orbax starts JAX, after which it would be too late

    weights = "ema" if run.config.train.ema_decay else "model"
    saved = read_chosen(workdir.checkpoints, checkpoint, {weights: None})
    # That of the nearest evaluation, for a step that had none.
    known = [entry for entry in workdir.history() if entry.get("threshold")]
    nearest = min(known, key=lambda entry: abs(entry["step"] - saved.step), default={})
    threshold = nearest.get("threshold", DEFAULT_THRESHOLD)
    variables = saved.parts[weights]
    return Trained(
        run.config, run.classes, variables, threshold, saved.step, weights, run.neck_probe
    )


def adjusted(
    stored: ConfigDict, overrides: Mapping[str, Any], trained_with: ConfigDict | None
) -> ConfigDict:
    """A trained model's config, with the changes that its weights allow."""
    config = copy.deepcopy(stored)
    if trained_with:
        config.model.neck.module = trained_with.model.neck.module
    override(config, overrides)
    if "data.source" in overrides and "data.images" not in overrides:
        config.data.images = None  # they are those of the run's own data
    config = validated(config)
    for key in overrides.keys() - FREE_KEYS - {"model.pretrained", "model.init_from"}:
        if not key.startswith(("data.", "eval.")) and config[key] != stored[key]:
            raise UserError(
                f"{key} is fixed by the run, at {stored[key]}. "
                "Only data.*, eval.* and train.precision can change."
            )
    config.model.pretrained = stored.model.pretrained
    return config


def require_same_neck(config: ConfigDict, probe: tuple[float, ...]) -> None:
    if (name := config.model.neck.name) not in NECKS:
        from mrfpn_jax.commands.neck_probe import probe_neck

        if not is_same_neck(probe, probe_neck(config)):
            raise UserError(f"It was trained with another neck: {name} computed something else.")


def open_for_use(
    source: str | os.PathLike[str],
    checkpoint: str,
    overrides: Mapping[str, Any],
    trained_with: ConfigDict | None,
) -> Trained:
    model = open_trained(source, checkpoint)
    config = adjusted(model.config, overrides, trained_with)
    require_same_neck(config, model.neck_probe)
    return replace(model, config=config)
