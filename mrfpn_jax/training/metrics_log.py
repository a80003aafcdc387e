"""`metrics.jsonl`: a line for each logged step."""

import json
import math
import time
from typing import Any

import jax
import numpy as np

from mrfpn_jax.console import say
from mrfpn_jax.errors import DivergedError
from mrfpn_jax.files import AnyPath, GrowingFile
from mrfpn_jax.training.step import Metrics

_SKIPS_BEFORE_STOPPING = 10


class MetricsLog:
    """Leaves each step's metrics on the device until `write` fetches them all."""

    def __init__(self, path: AnyPath, logged: bytes, steps: int, batch_size: int) -> None:
        """`logged` holds the lines up to the step that the run starts from."""
        self.file, self._batch_size = GrowingFile(path, logged), batch_size
        self._skip_limit, self._skipped_in_a_row = min(_SKIPS_BEFORE_STOPPING, steps), 0
        self._pending: list[Metrics] = []
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since, self._waited = time.perf_counter(), 0.0

    def waited_for_data(self, seconds: float) -> None:
        # A wait costs nothing while the device is still busy with the step before.
        if not self._pending or self._pending[-1].applied.is_ready():
            self._waited += seconds

    def add(self, metrics: Metrics) -> None:
        self._pending.append(metrics)

    def write(self, step: int) -> dict[str, Any] | None:
        """Logs the means since the last line. Raises if the run has stopped being finite."""
        if not self._pending:
            return None
        steps, self._pending = jax.device_get(self._pending), []
        seconds = time.perf_counter() - self._since
        applied = [metrics for metrics in steps if metrics.applied]

        def mean(values: list[Any]) -> float | None:
            return float(np.mean(values, dtype=np.float64)) if values else None

        line = {
            "step": step,
            "loss": mean([sum(metrics.losses.values()) for metrics in applied]),
            **{name: mean([m.losses[name] for m in applied]) for name in steps[0].losses},
            "gradient_norm": mean([metrics.gradient_norm for metrics in applied]),
            "learning_rate": float(steps[-1].learning_rate),
            "images_per_second": len(steps) * self._batch_size / seconds,
            "data_wait_share": self._waited / seconds,
            "skipped_steps": len(steps) - len(applied),
            "masked_images": int(sum(metrics.masked for metrics in steps)),
        }
        self.file.append(json.dumps(line).encode() + b"\n")
        self._watch_skips(steps, step)
        self.restart_clock()
        return line

    def _watch_skips(self, steps: list[Metrics], last: int) -> None:
        for step, metrics in enumerate(steps, last - len(steps) + 1):
            self._skipped_in_a_row = 0 if metrics.applied else self._skipped_in_a_row + 1
            if self._skipped_in_a_row == 1:
                say(f"Step {step} was skipped: {_culprit(metrics)} not finite.")
            if self._skipped_in_a_row >= self._skip_limit:
                raise DivergedError(
                    f"Stopped at step {step}: {_culprit(metrics)} not finite, and "
                    f"{self._skip_limit} steps in a row were skipped. Lower train.learning_rate, "
                    "or set train.precision=float32, and start again in a new workdir."
                )


def _culprit(metrics: Metrics) -> str:
    names = [name for name, value in metrics.losses.items() if not math.isfinite(value)]
    if not names:
        names = ["a BN statistic" if math.isfinite(metrics.gradient_norm) else "the gradient"]
    return " and ".join(names) + (" were" if len(names) > 1 else " was")
