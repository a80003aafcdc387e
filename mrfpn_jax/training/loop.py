"""The training loop: step, log, save, evaluate."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from mrfpn_jax.console import progress
from mrfpn_jax.errors import Interrupted, UserError
from mrfpn_jax.structures import Batch
from mrfpn_jax.training.checkpoints import Checkpoints
from mrfpn_jax.training.metrics_log import MetricsLog
from mrfpn_jax.training.state import State
from mrfpn_jax.training.stop_signals import deferred_stop

_SECONDS_BETWEEN_SAVES = 300


def run_steps(
    train_step: Callable[..., Any],
    state: State,
    stream: Iterator[Batch],
    steps: range,
    config: ConfigDict,
    log: MetricsLog,
    checkpoints: Checkpoints,
) -> State:
    """Takes the 0-based `steps`, and saves after the last of them."""
    train, seed = config.train, np.uint32(config.seed)
    saved_at, saved_step = time.monotonic(), steps.start
    log.restart_clock()
    bar = progress(
        desc="Training", initial=steps.start, total=train.steps, unit="step", smoothing=0.02
    )
    with bar, deferred_stop() as signals:
        for step in steps:
            asked_at = time.perf_counter()
            try:
                batch = next(stream)
            except UserError:
                # The data has gone, but the steps so far are good.
                if step > saved_step:
                    if step % train.log_every:
                        log.write(step)
                    checkpoints.save(step, state)
                raise
            log.waited_for_data(time.perf_counter() - asked_at)
            state, metrics = train_step(state, batch, seed, np.int32(step))
            log.add(metrics)
            bar.update()

            done, stopping = step + 1, bool(signals)
            if train.checkpoint_every:
                save = done % train.checkpoint_every == 0
            else:
                save = time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
            save = save or stopping or done == steps.stop
            if save or done % train.log_every == 0:
                bar.set_postfix(loss=log.write(done)["loss"], refresh=False)
            if save:
                checkpoints.save(done, state)
                saved_at, saved_step = time.monotonic(), done
            if stopping:
                break
    if signals:
        checkpoints.wait()
        raise Interrupted(
            f"Stopped and saved at step {done}. The same command resumes.", signals[0]
        )
    return state
