"""Checkpoints: the newest few in `checkpoints/STEP`, the best in `checkpoints/best/STEP`.

Orbax writes the arrays. A manifest with their digests is written last and removed first, so a
folder counts only while it is whole, on storage of any kind. Every host holds the whole state,
so one host reads and writes it alone.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np
import xxhash
from etils import epath

from mrfpn_jax.console import say
from mrfpn_jax.errors import UserError, gist
from mrfpn_jax.files import children, write_atomically, write_json
from mrfpn_jax.runs import FORMAT_VERSION, require_known_format
from mrfpn_jax.structures import Tree
from mrfpn_jax.training.orbax_io import restore_tree, save_tree

BEST = "best"
_MANIFEST, _RETIRED_MANIFEST, _LOG = "checkpoint.json", "damaged.json", "metrics.jsonl"


class Checkpoint(NamedTuple):
    step: int
    parts: dict[str, Tree]  # of a named `State`, on the host
    log: bytes = b""  # metrics.jsonl as it stood, since that file may lag behind or run ahead
    score: float | None = None


class DamagedError(UserError):
    """A checkpoint is not as it was written."""


def _digests(checkpoint: Checkpoint) -> dict[str, str]:
    digests = {_LOG: xxhash.xxh3_64_hexdigest(checkpoint.log)}
    for part, tree in checkpoint.parts.items():
        digest = xxhash.xxh3_64()
        for leaf in jax.tree.leaves(tree):
            digest.update(np.ascontiguousarray(leaf).data)
        digests[part] = digest.hexdigest()
    return digests


def write(folder: epath.Path, checkpoint: Checkpoint) -> None:
    path = folder / str(checkpoint.step)
    manifest = {"step": checkpoint.step, "score": checkpoint.score, "digests": _digests(checkpoint)}
    _remove(path)
    try:
        for part, tree in checkpoint.parts.items():
            save_tree(path / part, tree)
        write_atomically(path / _LOG, checkpoint.log)
        write_json(path / _MANIFEST, {"format_version": FORMAT_VERSION, **manifest})
    except Exception:
        with suppress(Exception):  # it may be what fills the disk
            _remove(path)
        raise


def read(folder: epath.Path, step: int, like: Mapping[str, Tree]) -> Checkpoint:
    """The parts that `like` gives the shapes of."""
    path = folder / str(step)
    try:
        manifest: dict[str, Any] = json.loads((path / _MANIFEST).read_bytes())
        require_known_format(manifest["format_version"], path)
        parts = {part: restore_tree(path / part, shapes) for part, shapes in like.items()}
        checkpoint = Checkpoint(step, parts, (path / _LOG).read_bytes(), manifest["score"])
        if _digests(checkpoint).items() - manifest["digests"].items():
            raise ValueError("its contents are not those that were saved")
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Orbax raises a bare Exception for some damage
        raise DamagedError(f"{path} is damaged: {gist(error)}") from error
    return checkpoint


def read_newest(folder: epath.Path, like: Mapping[str, Tree]) -> Checkpoint | None:
    """The newest that is whole, with a notice for each that is not. None if none was finished."""
    saved = saved_steps(folder)
    for step in reversed(_begun_steps(folder)):
        if step not in saved:
            say(f"Note: checkpoint {step} is not whole, and is passed over.")
            continue
        try:
            return read(folder, step, like)
        except DamagedError as error:
            if step == saved[0]:
                raise DamagedError(
                    f"{error}\nThere is no whole checkpoint before it. If the files are still "
                    "being copied, wait. To start again, pick another --workdir."
                ) from error
            say(f"Note: {error}\nThe checkpoint before it takes over.")
    return None


def read_chosen(folder: epath.Path, which: str, like: Mapping[str, Tree]) -> Checkpoint:
    """The "last" or "best" checkpoint, or that of a step."""
    newest, best = saved_steps(folder), saved_steps(folder / BEST)
    if not newest:
        raise UserError(f"{folder} holds no checkpoint yet. Train first.")
    if which == "last" and (checkpoint := read_newest(folder, like)):
        return checkpoint
    choices = {str(n): (folder if n in newest else folder / BEST, n) for n in sorted(newest + best)}
    choices["last"] = folder, newest[-1]
    if best:
        choices[BEST] = folder / BEST, best[-1]
    if which not in choices:
        raise UserError(f"There is no checkpoint {which}. Choose from: {', '.join(choices)}.")
    return read(*choices[which], like)


def saved_steps(folder: epath.Path) -> list[int]:
    return [step for step in _begun_steps(folder) if (folder / str(step) / _MANIFEST).exists()]


def retire(folder: epath.Path, step: int) -> None:
    """It no longer counts, but stays until the run has passed it."""
    (folder / str(step) / _MANIFEST).replace(folder / str(step) / _RETIRED_MANIFEST)


def prune(folder: epath.Path, newest: int, kept: Collection[int]) -> None:
    for step in _begun_steps(folder):
        if step < newest and step not in kept:
            _remove(folder / str(step))


def _begun_steps(folder: epath.Path) -> list[int]:
    return sorted(int(path.name) for path in children(folder) if path.name.isdecimal())


def _remove(path: epath.Path) -> None:
    (path / _MANIFEST).unlink(missing_ok=True)
    path.rmtree(missing_ok=True)
