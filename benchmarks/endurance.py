"""A long run with the default saves: what they cost, and whether the host's memory grows."""

import argparse
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import psutil

import mrfpn_jax
from mrfpn_jax.training.recorder import Recorder
from mrfpn_jax.training.saver import Saver

_PARTS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a data set")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--batch", type=int, default=8)
    args = parser.parse_args()
    config = mrfpn_jax.get_config("mrfpn_d0")
    config.data.update(source=args.source, image_size=args.size)
    config.train.update(steps=args.steps, batch_size=args.batch, optimizer="adamw")

    blocking, writing, resident, ends = list[float](), list[float](), list[int](), list[float]()
    process, after_step = psutil.Process(), Recorder.after_step

    def timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments)
            seconds.append(time.perf_counter() - started)
            return result

        return run

    def sampled(*arguments: Any) -> Any:
        resident.append(process.memory_info().rss)
        ends.append(time.perf_counter())
        return after_step(*arguments)

    with (
        tempfile.TemporaryDirectory() as workdir,
        mock.patch.object(Saver, "save", timed(Saver.save, blocking)),
        mock.patch.object(Saver, "_write", timed(Saver._write, writing)),
        mock.patch.object(Saver, "_keep_if_best", timed(Saver._keep_if_best, writing)),
        mock.patch.object(Recorder, "after_step", sampled),
    ):
        mrfpn_jax.train(config, workdir)
    whole = time.perf_counter() - ends[0]
    print(f"{whole:.0f} s from the first step; a step takes {np.median(np.diff(ends)):.3f} s")
    print(f"A save holds up the steps for {np.median(blocking):.3f} s")
    # As if the steps stood still while a checkpoint is written.
    print(
        f"{len(blocking)} checkpoints and the best took {sum(writing):.1f} s to write: "
        f"at most {(sum(writing) + sum(blocking)) / whole:.2%} of the run"
    )
    medians = (f"{np.median(part) / 1e6:.0f}" for part in np.array_split(resident, _PARTS))
    print(f"Resident MB in each tenth of the run: {' '.join(medians)}")


if __name__ == "__main__":
    main()
