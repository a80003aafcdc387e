"""When a run evaluates, and when it is finished, by what its workdir holds."""

from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from mrfpn_jax.runs import Workdir
from mrfpn_jax.structures import Tree
from mrfpn_jax.training import checkpoints


class Milestones:
    def __init__(
        self,
        workdir: Workdir,
        config: ConfigDict,
        headline: Callable[[dict[str, Any]], dict[str, float]],
    ) -> None:
        self._workdir, self._config, self._headline = workdir, config, headline

    def evaluation_steps(self, start: int, is_labelled: bool) -> list[int]:
        steps, every = self._config.train.steps, self._config.eval.every
        along_the_way = range(every, steps, every) if every and is_labelled else ()
        # A run that stopped inside an evaluation takes that one again.
        done = self._workdir.last_report().get("step")
        return [s for s in along_the_way if s > start or s == start != done] + [steps]

    def has_lost_patience(self) -> bool:
        """Whether the last `train.patience` evaluations have all failed to beat the best."""
        if not (patience := self._config.train.patience):
            return False
        done = self._workdir.last_report().get("step", 0)
        history = [entry for entry in self._workdir.history() if entry["step"] <= done]
        scores = [next(iter(self._headline(entry).values()), 0) for entry in history]
        return len(scores) > patience and max(scores[-patience:]) <= max(scores[:-patience])

    def report_if_finished(self, shapes: Mapping[str, Tree]) -> dict[str, Any] | None:
        report, folder = self._workdir.last_report(), self._workdir.checkpoints
        step = report.get("step")
        if step is None or (step != self._config.train.steps and not self.has_lost_patience()):
            return None
        try:
            # Results whose checkpoints were cleared away must not be trained over.
            if checkpoints.saved_steps(folder):
                checkpoints.read(folder, step, shapes)
        except checkpoints.DamagedError:
            return None  # the last steps are taken again
        return report
