"""Orbax checkpoints: the newest few in `checkpoints/STEP`, the best in `checkpoints/best/STEP`."""

from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from mrfpn_jax.errors import UserError
from mrfpn_jax.structures import Tree
from mrfpn_jax.training.packing import Packing
from mrfpn_jax.training.state import State, named

_BEST = "best"


class Checkpoints:
    """Saves in the background, and atomically. `close` waits for the saves."""

    def __init__(self, folder: Path, packing: Packing, keep: int) -> None:
        self._packing = packing
        self._newest = ocp.CheckpointManager(
            folder, options=ocp.CheckpointManagerOptions(max_to_keep=keep)
        )
        self._best = ocp.CheckpointManager(
            folder / _BEST,
            options=ocp.CheckpointManagerOptions(
                max_to_keep=1, best_fn=lambda metrics: metrics["score"]
            ),
        )

    def save(self, step: int, state: State) -> None:
        if step != self._newest.latest_step():
            self._newest.save(step, args=self._save_args(state))

    def save_if_best(self, step: int, state: State, score: float) -> None:
        """The best is for use and not for resuming, so it leaves out the optimizer."""
        best = self._best.best_step()
        if best is None or (step > best and score > self._best.metrics(best)["score"]):
            weights = self._save_args(state._replace(optimizer=None))
            self._best.save(step, args=weights, metrics={"score": score})

    def wait(self) -> None:
        self._newest.wait_until_finished()
        self._best.wait_until_finished()

    def close(self) -> None:
        self._newest.close()
        self._best.close()

    def _save_args(self, state: State) -> ocp.args.Composite:
        # A copy, since the next step overwrites the state while the save goes on.
        parts = named(jax.tree.map(np.array, state), self._packing)._asdict()
        return ocp.args.Composite(
            **{
                name: ocp.args.StandardSave(tree)
                for name, tree in parts.items()
                if tree is not None
            }
        )


def saved_steps(folder: Path) -> list[int]:
    # Orbax gives a folder the step's bare number only once it is complete.
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def find_checkpoint(folder: Path, which: str) -> Path:
    """The folder of the "last" or "best" checkpoint, or of a step."""
    newest = {step: folder / str(step) for step in saved_steps(folder)}
    best = {step: folder / _BEST / str(step) for step in saved_steps(folder / _BEST)}
    if not newest:
        raise UserError(f"{folder} holds no checkpoint yet. Train first.")
    choices = {str(step): path for step, path in sorted((best | newest).items())}
    choices["last"] = newest[max(newest)]
    if best:
        choices[_BEST] = best[max(best)]
    if which not in choices:
        raise UserError(f"There is no checkpoint {which}. Choose from: {', '.join(choices)}.")
    return choices[which]


def restore(checkpoint: Path, part: str, like: Tree) -> Tree:
    """One part of a named `State`, on the host."""
    wanted = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), like)
    with ocp.StandardCheckpointer() as checkpointer:
        try:
            return checkpointer.restore(checkpoint / part, wanted)
        except Exception as error:  # Orbax raises a bare Exception for some damage
            raise UserError(
                f"Could not read {checkpoint}: {str(error)[:200]}\n"
                "If it is damaged, move that folder away: the checkpoint before it takes over."
            ) from error
