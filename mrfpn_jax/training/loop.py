"""The training loop."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from mrfpn_jax.console import progress
from mrfpn_jax.errors import Interrupted, UserError
from mrfpn_jax.hosts.group import Hosts
from mrfpn_jax.structures import Batch
from mrfpn_jax.training.recorder import Recorder
from mrfpn_jax.training.state import State


def run_steps(
    train_step: Callable[..., Any],
    state: State,
    stream: Iterator[Batch],
    steps: range,
    config: ConfigDict,
    hosts: Hosts,
    recorder: Recorder | None,
) -> State:
    """Takes the 0-based `steps`, and saves after the last of them. `stream` is a polled one."""
    seed, total = np.uint32(config.seed), config.train.steps
    if recorder:
        recorder.log.restart_clock()
    bar = progress(desc="Training", initial=steps.start, total=total, unit="step", smoothing=0.02)
    with bar, hosts.watching("training step"):
        for step in steps:
            asked_at = time.perf_counter()
            try:
                batch = next(stream)
            except (UserError, Interrupted) as reason:
                # Whatever the reason, the steps so far are good.
                if recorder:
                    recorder.save(step, state)
                if isinstance(reason, Interrupted):
                    raise stopped_at(step, reason) from None
                raise
            if recorder:
                recorder.log.waited_for_data(time.perf_counter() - asked_at)
            state, metrics = train_step(state, batch, seed, np.int32(step))
            bar.update()
            if recorder:
                with hosts.deferring():
                    if line := recorder.after_step(step + 1, state, metrics):
                        bar.set_postfix(loss=line["loss"], refresh=False)
                    if step + 1 == steps.stop:
                        recorder.save(steps.stop, state)
    return state


def stopped_at(step: int, reason: Interrupted) -> Interrupted:
    saved = f"Stopped and saved at step {step}" if step else "Stopped before the first step"
    return Interrupted(f"{saved}. The same command resumes.", reason.signal_number)
