"""Times what surrounds the step: a whole run and the loader beside effdet's, and the start."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.worker import PEER_PYTHON, ROOT

_MAIN = (sys.executable, "-m", "mrfpn_jax.main")
_PEER = (PEER_PYTHON, "-W", "ignore", "-m", "benchmarks.peer_run")
_ROUNDS, _BATCH = 5, 8
_SLICE_SECONDS = {"effdet": 20, "ours": 10}  # so that they end at about the same time


def _flags(settings: dict[str, object]) -> list[str]:
    return [f"--config.{key}={value}" for key, value in settings.items()]


def _environment(folder: Path) -> dict[str, str]:
    """With our caches in `folder`. Downloaded weights stay where they are."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return {"HF_HOME": str(usual / "huggingface"), **os.environ, "XDG_CACHE_HOME": str(folder)}


def whole(data: Path, folder: Path) -> None:
    """The two are stopped and continued in turn, so that both meet the same machine."""
    voc, size, epochs = data / "voc2007_small/VOC2007", 256, 3
    settings = {
        "data.source": voc,
        "data.image_size": size,
        "model.pretrained": "efficientnet_b0.ra_in1k",
        "model.stochastic_depth": 0.1,  # effdet's
        "train.batch_size": _BATCH,
        "train.epochs": epochs,
        "train.optimizer": "adamw",
        "eval.every": 0,
        "eval.nms": "hard",
    }
    theirs = json.dumps([str(voc), size, _BATCH, epochs, str(folder / "effdet")])
    commands = {
        "ours": [*_MAIN, "--config=mrfpn_d0", *_flags(settings), f"--workdir={folder / 'run'}"],
        "effdet": [*_PEER, "whole_run", theirs],
    }
    running: dict[str, subprocess.Popen[bytes]] = {}
    seconds = dict.fromkeys(commands, 0.0)
    try:
        while waiting := [x for x in commands if x not in running or running[x].poll() is None]:
            for name in waiting:
                started = time.perf_counter()
                if name not in running:
                    running[name] = subprocess.Popen(
                        commands[name], cwd=ROOT, env=_environment(folder), start_new_session=True
                    )
                os.killpg(running[name].pid, signal.SIGCONT)
                try:
                    if running[name].wait(_SLICE_SECONDS[name]):
                        raise SystemExit(f"{name} failed")
                except subprocess.TimeoutExpired:
                    os.killpg(running[name].pid, signal.SIGSTOP)
                seconds[name] += time.perf_counter() - started
    finally:
        for process in running.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    lines = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    # A stop may fall into a wait, and so lengthen a few of them.
    waits = statistics.median(line["data_wait_share"] for line in lines)
    print(
        f"Whole run: ours {seconds['ours']:.0f} s, effdet {seconds['effdet']:.0f} s, "
        f"{seconds['effdet'] / seconds['ours']:.2f} times as fast; {waits:.1%} waiting for data"
    )


def loader(data: Path, _: Path) -> None:
    """COCO's JPEGs to augmented batches of 640², both sides on one core."""
    import numpy as np

    from mrfpn_jax.data.augment import Augmentation
    from mrfpn_jax.data.catalog import Catalog
    from mrfpn_jax.data.loader import TrainingImages, batches
    from mrfpn_jax.data.plan import Plan

    coco, size, epochs = data / "tiny_coco", 640, 8
    split = Catalog(str(coco)).load("train2017")
    steps = epochs * len(split) // _BATCH

    def ours(seed: int) -> float:
        draws = Plan(split.upright_sizes, (size, size), _BATCH, seed, steps).draws()
        examples = TrainingImages(split, (size, size), Augmentation((0.1, 2.0))).examples(
            draws, 100
        )
        started = time.perf_counter()
        with batches(examples, _BATCH, lambda batch: batch, threads=1) as stream:
            return sum(len(batch.images) for batch in stream) / (time.perf_counter() - started)

    command = [*_PEER, "loading", json.dumps([str(coco), size, _BATCH, epochs])]
    rates = [
        (ours(seed), float(subprocess.check_output(command, cwd=ROOT).split()[-1]))
        for seed in range(_ROUNDS)
    ]
    own, theirs = np.median(rates, 0)
    print(f"Loader: ours {own:.0f}, effdet {theirs:.0f} images/s, {own / theirs:.2f} times as fast")


def start(data: Path, folder: Path) -> None:
    """D1 at 640², from the command until its first step begins and until that is logged."""
    settings = {
        "data.source": data / "bccd",
        "model.pretrained": "tf_efficientnet_b1.ns_jft_in1k",
        "train.batch_size": 2,
        "train.log_every": 1,
    }
    for number, cache in enumerate(("cold", *["cached"] * 3)):
        log = folder / f"run{number}/metrics.jsonl"
        command = [*_MAIN, "--config=mrfpn_d1", *_flags(settings), f"--workdir={log.parent}"]
        started, begun = time.perf_counter(), 0.0
        with subprocess.Popen(command, cwd=ROOT, env=_environment(folder)) as process:
            while not (begun and log.stat().st_size):
                if process.poll() is not None:
                    raise SystemExit(f"{command} failed")
                time.sleep(0.05)
                begun = begun or log.exists() * (time.perf_counter() - started)
            ended = time.perf_counter() - started
            process.kill()
        print(
            f"\nStart, {cache}: the first step runs from {begun:.1f} to {ended:.1f} s", flush=True
        )


def main() -> None:
    parts = {part.__name__: part for part in (start, loader, whole)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the public test data")
    parser.add_argument("--part", action="append", choices=parts)
    args = parser.parse_args()
    cores = os.sched_getaffinity(0)
    for name in args.part or parts:
        os.sched_setaffinity(0, [min(cores)] if name == "loader" else cores)
        with tempfile.TemporaryDirectory() as folder:
            parts[name](args.data.resolve(), Path(folder))


if __name__ == "__main__":
    main()
