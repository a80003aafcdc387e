"""One tree of host arrays to and from Orbax's format, by one host alone."""

import functools
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from mrfpn_jax.files import in_bucket
from mrfpn_jax.structures import Tree


def save_tree(path: epath.Path, tree: Tree) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with _checkpointer() as checkpointer, _plainly_named(path) as plain:
        checkpointer.save(plain, tree)


@contextmanager
def _plainly_named(path: epath.Path) -> Iterator[epath.Path]:
    """Under `run [1]` Orbax's glob misses its own files, and it saves an empty index.

    It also takes a backslash for a slash.
    """
    if in_bucket(path) or not {"[", "\\"} & set(str(path)):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        os.symlink(path.parent, link := epath.Path(scratch, "link"))
        yield link / path.name


def restore_tree(path: epath.Path, like: Tree) -> Tree:
    """With no `like`, it comes as nested dicts."""
    with _checkpointer() as checkpointer, _plainly_named(path) as plain:
        like = like or checkpointer.metadata(plain).item_metadata.tree
        empty = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), like)
        return checkpointer.restore(plain, empty)


def _checkpointer() -> ocp.Checkpointer:
    _hush_echoes()
    host = jax.process_index() if jax.distributed.is_initialized() else 0
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


@functools.cache
def _hush_echoes() -> None:
    """After one array fails, each of the others prints a traceback, which buries the cause."""
    usual = sys.unraisablehook

    def report(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            usual(unraisable)

    sys.unraisablehook = report
    logging.getLogger("absl").addFilter(lambda record: "_SignalingThread" not in str(record.msg))
