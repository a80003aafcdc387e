"""Everything that a run writes. Only the lead host has one."""

import json
import time
from collections.abc import Callable
from typing import Any

import jax

from mrfpn_jax.files import remove_drafts, storage_errors, write_json
from mrfpn_jax.lease import Lease
from mrfpn_jax.runs import Run, Workdir
from mrfpn_jax.training import checkpoints
from mrfpn_jax.training.events import Events
from mrfpn_jax.training.metrics_log import MetricsLog
from mrfpn_jax.training.packing import Packing
from mrfpn_jax.training.saver import Saver
from mrfpn_jax.training.state import State
from mrfpn_jax.training.step import Metrics


class Recorder:
    """It writes nothing until a step has worked, so a run that cannot start leaves no trace."""

    def __init__(
        self,
        run: Run,
        workdir: Workdir,
        packing: Packing,
        lease: Lease,
        start: int,
        logged: bytes,
        describe_data: Callable[[], None],
    ) -> None:
        self._run, self._train, self._workdir, self._lease = run, run.config.train, workdir, lease
        self._describe_data, self._has_begun = describe_data, False
        self._saver = Saver(workdir.checkpoints, packing, self._train, lease)
        self._events = Events(workdir.events)
        self._saved_step, self._saved_at = start, time.monotonic()
        self.log = MetricsLog(
            workdir.metrics_file, logged, self._train.steps, self._train.batch_size
        )

    def after_step(self, done: int, state: State, metrics: Metrics) -> dict[str, Any] | None:
        """Logs and saves if it is time to. Returns the logged line."""
        train = self._train
        self.log.add(metrics)
        self._begin(metrics)
        is_due = time.monotonic() - self._saved_at > train.checkpoint_seconds or (
            train.checkpoint_every and done % train.checkpoint_every == 0
        )
        line = self._write_line(done) if is_due or done % train.log_every == 0 else None
        if is_due:
            self.save(done, state)
        return line

    def save(self, step: int, state: State) -> None:
        if step > self._saved_step:
            self._write_line(step)
            with storage_errors(self._workdir.path):
                self.log.file.publish()
                self._events.file.publish()
            self._saver.save(step, state, self.log.file.contents)
            self._saved_step, self._saved_at = step, time.monotonic()

    def after_evaluation(
        self,
        report: dict[str, Any],
        score: float | None,
        write_results: Callable[[], None],
    ) -> None:
        self._begin()
        if score is not None:
            self._saver.save_if_best(report["step"], score)
        # The results mark the evaluation as done, so the checkpoints go first.
        self._saver.wait()
        with storage_errors(self._workdir.path):
            self._lease.require_held(look=True)
            figures = {key: x for key, x in report.items() if key == "step" or isinstance(x, float)}
            earlier = [entry for entry in self._workdir.history() if entry["step"] < report["step"]]
            write_json(self._workdir.history_file, [*earlier, figures])
            self._events.add("eval", figures)
            self._events.file.publish()
            write_results()

    def close(self) -> None:
        self._saver.close()

    def _write_line(self, step: int) -> dict[str, Any] | None:
        self._saver.raise_if_failed()
        self._lease.require_held()
        with storage_errors(self._workdir.path):
            if line := self.log.write(step):
                self._events.add("train", line)
            return line

    def _begin(self, first_step: Metrics | None = None) -> None:
        if self._has_begun:
            return
        jax.block_until_ready(first_step)
        workdir, start = self._workdir, self._saved_step
        with storage_errors(workdir.path):
            self._lease.require_held(look=True)
            remove_drafts(workdir.path)
            workdir.write(self._run)
            self._describe_data()
            # What came after the checkpoint that the run resumed from will be made again.
            if workdir.last_report().get("step", 0) > start:
                workdir.eval_file.unlink()
            for step in checkpoints.saved_steps(workdir.checkpoints):
                if step > start:
                    checkpoints.retire(workdir.checkpoints, step)
            self.log.file.rewrite()
            evaluations = [entry for entry in workdir.history() if entry["step"] <= start]
            self._events.begin(map(json.loads, self.log.file.contents.splitlines()), evaluations)
        self._has_begun = True
