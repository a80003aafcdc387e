"""A run's folder, and what makes two runs the same."""

import json
import math
import os
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import mrfpn_jax
from mrfpn_jax.config.defaults import efficientdet
from mrfpn_jax.config.keys import assign, flatten
from mrfpn_jax.errors import UserError
from mrfpn_jax.files import AUDIT_FILE, require_writable, write_json

FORMAT_VERSION = 1
_ROUNDING = 2e-4
# These do not change what a run computes, beyond rounding, so they may change on resume.
# The data's location is among them, because its labels are compared instead.
FREE_KEYS = frozenset(
    {
        "data.source",
        "data.images",
        "data.tfds_dir",
        "data.threads",
        "data.max_objects",
        "data.voc_recipe",  # acts through the splits
        "model.neck.module",  # what it computes is compared instead
        "train.sgd_rate_at_16",  # acts through train.learning_rate
        "train.epochs",  # acts through train.steps
        "train.precision",
        "train.remat",
        "train.log_every",
        "train.checkpoint_every",
        "train.keep_checkpoints",
        "eval.every",
        "eval.batch_size",
        "eval.scorer",
    }
)
_LIBRARIES = (
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "grain",
    "numpy",
    "pycocotools",
    "hotcoco",
)


@dataclass(frozen=True)
class Run:
    """The contents of `config.json`."""

    config: ConfigDict
    derived: tuple[str, ...]  # the keys that were left unset
    classes: tuple[str, ...]
    class_ids: tuple[int | str | None, ...]
    fingerprints: dict[str, str]  # of the "train" and "eval" labels
    neck_probe: tuple[float, ...] = ()  # what a user's own neck computes

    def differences(self, other: "Run") -> list[str]:
        mine, theirs = flatten(self.config), flatten(other.config)
        return (
            [
                f"{key}: {mine.get(key)} there, {theirs.get(key)} now"
                for key in sorted((mine.keys() | theirs.keys()) - FREE_KEYS)
                if mine.get(key) != theirs.get(key)
            ]
            + [
                f"data.source: the {use} images or their labels differ"
                for use, fingerprint in self.fingerprints.items()
                if fingerprint != other.fingerprints[use]
            ]
            + self.neck_differences(other.neck_probe)
        )

    def neck_differences(self, probe: tuple[float, ...]) -> list[str]:
        weights = slice(1)
        if probe[weights] == self.neck_probe[weights] and len(probe) == len(self.neck_probe):
            pairs = zip(probe, self.neck_probe, strict=True)
            if all(math.isclose(a, b, rel_tol=_ROUNDING, abs_tol=_ROUNDING) for a, b in pairs):
                return []
        return [f"model.neck: {self.config.model.neck.name} computed something else there"]

    def requested_config(self) -> ConfigDict:
        """The config as it was given, with derived values unset again."""
        return _config_from({**flatten(self.config), **dict.fromkeys(self.derived)})


class Workdir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(path):
            raise UserError(f"The workdir must be a folder on this machine, not {path}.")
        self.path = Path(path).expanduser().resolve()
        self.config_file = self.path / "config.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.roster_file = self.path / "images.json"
        self.audit_file = self.path / AUDIT_FILE
        self.checkpoints = self.path / "checkpoints"
        self.profiles = self.path / "profile"

    def read(self) -> Run:
        try:
            stored = json.loads(self.config_file.read_bytes())
            version = stored["format_version"]
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(
                f"{self.path} holds no run: it has no config.json. Check --workdir."
            ) from None
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"{self.config_file} is not a run's config. Pick another --workdir."
            ) from None
        if version > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer mrfpn_jax. Upgrade to open it.")
        return Run(
            config=_config_from(flatten(stored["config"])),
            derived=tuple(stored["derived"]),
            classes=tuple(stored["classes"]),
            class_ids=tuple(stored["class_ids"]),
            fingerprints=stored["fingerprints"],
            neck_probe=tuple(stored["neck_probe"]),
        )

    def read_if_started(self) -> Run | None:
        """The run in this folder. If there is none, checks that one can be written safely."""
        if self.config_file.exists():
            return self.read()
        require_writable(self.path, "--workdir")
        own = (self.checkpoints, self.metrics_file, self.roster_file, self.audit_file)
        for name in (*(path.name for path in own), "eval.json", "detections.json"):
            if (self.path / name).exists():
                raise UserError(
                    f"{self.path} holds {name} but no config.json. Pick another --workdir."
                )
        return None

    def write(self, run: Run) -> None:
        if (stored_run := self.read_if_started()) and stored_run.differences(run):
            raise UserError(f"Another run has just started in {self.path}. Pick another --workdir.")
        versions = {name: metadata.version(name) for name in _LIBRARIES}
        config = run.config.to_dict()
        config["model"]["neck"]["module"] = None  # a user's code is never stored
        stored = {
            "format_version": FORMAT_VERSION,
            **vars(run),
            "config": config,
            "versions": {"mrfpn_jax": mrfpn_jax.__version__, **versions},
        }
        write_json(self.config_file, stored)


def _config_from(values: dict[str, Any]) -> ConfigDict:
    """Starts from the defaults, which carry each key's type."""
    config = efficientdet(0)
    with config.unlocked():
        for key, value in values.items():
            assign(config, key, value)
    return config
