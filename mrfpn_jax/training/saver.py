"""Saves checkpoints in the background, and drops an old one only once a newer is whole."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from mrfpn_jax.console import say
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
        self._start(self._write_newest, state, Checkpoint(step, {}, log))

    def save_if_best(self, step: int, state: State, score: float) -> None:
        """The best is for use and not for resuming, so it leaves out the optimizer."""
        weights = state._replace(optimizer=None)
        self._start(self._write_if_best, weights, Checkpoint(step, {}, score=score))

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

    def _start(self, write: Callable[[Checkpoint], None], state: State, bare: Checkpoint) -> None:
        self.wait()
        state = jax.tree.map(np.array, state)  # the next step overwrites the original

        def run() -> None:
            with storage_errors(self._folder, Exception):
                self._lease.require_held(look=True)
                write(bare._replace(parts=named_parts(state, self._packing)))

        self._pending = self._thread.submit(run)

    def _write_newest(self, checkpoint: Checkpoint) -> None:
        checkpoints.write(self._folder, checkpoint)
        if not self._has_read_back:  # storage that cannot hold one must not cost the older ones
            checkpoints.read(self._folder, checkpoint.step, checkpoint.parts)
            self._has_read_back = True
        newest = checkpoints.saved_steps(self._folder)[-self._train.keep_checkpoints :]
        # Extending a run must not cost the weights that it had ended with.
        kept = {*newest, *(self._train.extended_from or ())}
        checkpoints.prune(self._folder, checkpoint.step, kept)

    def _write_if_best(self, checkpoint: Checkpoint) -> None:
        folder = self._folder / BEST
        if self._best_score is None:
            self._best_score = self._stored_best_score(checkpoint)
        assert checkpoint.score is not None
        if self._best_score is None or checkpoint.score > self._best_score:
            checkpoints.write(folder, checkpoint)
            self._best_score = checkpoint.score
        saved = checkpoints.saved_steps(folder)
        # After a fall-back, the new best may be of an earlier step than the one that it beats.
        best = checkpoint.step if checkpoint.step in saved else saved[-1]
        checkpoints.prune(folder, self._train.steps + 1, {best})

    def _stored_best_score(self, like: Checkpoint) -> float | None:
        folder = self._folder / BEST
        for step in reversed(checkpoints.saved_steps(folder)):
            try:
                return checkpoints.read(folder, step, like.parts).score
            except DamagedError as error:
                say(f"Note: {error}\nThe best from here on takes its place.")
                checkpoints.retire(folder, step)
        return None
