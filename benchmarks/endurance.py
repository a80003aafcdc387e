"""A long run: what its saves cost, and whether the host's memory grows."""

import argparse
import tempfile
import time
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
    parser.add_argument("--save-seconds", type=int, default=300, help="less gives more samples")
    args = parser.parse_args()
    config = mrfpn_jax.get_config("mrfpn_d0")
    config.data.update(source=args.source, image_size=args.size)
    config.train.update(steps=args.steps, batch_size=args.batch, optimizer="adamw")
    usual, config.train.checkpoint_seconds = config.train.checkpoint_seconds, args.save_seconds

    saves, resident, ends = list[tuple[float, float]](), list[int](), list[float]()
    process, after_step, write = psutil.Process(), Recorder.after_step, Saver._write

    def timed(*arguments: Any) -> None:
        started = time.perf_counter()
        write(*arguments)
        saves.append((started, time.perf_counter()))

    def sampled(*arguments: Any) -> Any:
        resident.append(process.memory_info().rss)
        ends.append(time.perf_counter())
        return after_step(*arguments)

    with (
        tempfile.TemporaryDirectory() as workdir,
        mock.patch.object(Saver, "_write", timed),
        mock.patch.object(Recorder, "after_step", sampled),
    ):
        mrfpn_jax.train(config, workdir)
    step, lost = float(np.median(np.diff(ends))), []
    for first, last in np.searchsorted(ends, saves).tolist():
        if 0 < first < last - 1 < len(ends) - 1:  # steps went on beside it, not an evaluation
            lost.append(ends[last] - ends[first - 1] - (last - first + 1) * step)
    writing = np.median(np.diff(saves))
    print(f"A step takes {step:.3f} s, and a checkpoint {writing:.1f} s in the background")
    if lost:
        print(
            f"Each of {len(lost)} saves delayed the steps by {np.mean(lost):.2f} s on average: "
            f"{np.mean(lost) / usual:.2%} of a run that saves every {usual} s"
        )
    medians = (f"{np.median(part) / 1e6:.0f}" for part in np.array_split(resident, _PARTS))
    print(f"Resident MB in each tenth of the run: {' '.join(medians)}")


if __name__ == "__main__":
    main()
