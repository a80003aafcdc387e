"""Saves checkpoints in the background, and drops an old one only once a newer is whole."""

import gc
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from mrfpn_jax.console import say
from mrfpn_jax.devices import release_memory
from mrfpn_jax.files import storage_errors
from mrfpn_jax.lease import Lease
from mrfpn_jax.training import checkpoints
from mrfpn_jax.training.checkpoints import BEST, Checkpoint, DamagedError
from mrfpn_jax.training.packing import Packing
from mrfpn_jax.training.state import State, named_parts


class Saver:
    def __init__(
        self, folder: epath.Path, packing: Packing, train: ConfigDict, lease: Lease
    ) -> None:
        self._folder, self._packing, self._train, self._lease = folder, packing, train, lease
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._best_score: float | None = None
        self._has_read_back = False

    def save(self, step: int, state: State, log: bytes) -> None:
        self.wait()
        state = jax.tree.map(np.array, state)  # the next step overwrites the original
        self._start(lambda: self._write(Checkpoint(step, named_parts(state, self._packing), log)))

    def save_if_best(self, step: int, score: float) -> None:
        """Of a step that has been saved."""
        self.wait()
        self._start(lambda: self._keep_if_best(step, score))

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()

    def _start(self, write: Callable[[], None]) -> None:
        def run() -> None:
            with storage_errors(self._folder, Exception):
                self._lease.require_held(look=True)
                write()

        self._pending = self._thread.submit(run)

    def _write(self, checkpoint: Checkpoint) -> None:
        checkpoints.write(self._folder, checkpoint)
        if not self._has_read_back:  # storage that cannot hold one must not cost the older ones
            checkpoints.read(self._folder, checkpoint.step, checkpoint.parts)
            self._has_read_back = True
        newest = checkpoints.saved_steps(self._folder)[-self._train.keep_checkpoints :]
        # Extending a run must not cost the weights that it had ended with.
        kept = {*newest, *(self._train.extended_from or ())}
        checkpoints.prune(self._folder, checkpoint.step, kept)
        # Orbax leaves megabytes in cycles and fragments, which would add up over days.
        gc.collect()
        release_memory()

    def _keep_if_best(self, step: int, score: float) -> None:
        """The best is for use and not for resuming, so it leaves out the optimizer."""
        folder, parts = self._folder / BEST, ["model", *["ema"] * bool(self._train.ema_decay)]
        if self._best_score is None:
            self._best_score = self._stored_best_score(parts)
        if self._best_score is None or score > self._best_score:
            checkpoints.copy_as_best(self._folder, step, parts, score)
            self._best_score = score
        saved = checkpoints.saved_steps(folder)
        # After a fall-back, the new best may be of an earlier step than the one that it beats.
        checkpoints.prune(folder, self._train.steps + 1, {step if step in saved else saved[-1]})

    def _stored_best_score(self, parts: list[str]) -> float | None:
        folder = self._folder / BEST
        for step in reversed(checkpoints.saved_steps(folder)):
            try:
                return checkpoints.read(folder, step, dict.fromkeys(parts)).score
            except DamagedError as error:
                say(f"Note: {error}\nThe best from here on takes its place.")
                checkpoints.retire(folder, step)
        return None
