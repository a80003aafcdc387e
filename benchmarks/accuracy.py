"""AP and wall-clock time of whole runs, beside effdet's. Fills in docs/mrfpn-plus.md and its plot.

A run that already has its figures there is skipped. Empty its cells to run it again.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.plot import svg
from benchmarks.worker import PEER_PYTHON
from mrfpn_jax.reporting.charts import chart
from mrfpn_jax.weights.hub import download

_ROOT = Path(__file__).parents[1]
_PAGE, _PLOT = _ROOT / "docs/mrfpn-plus.md", _ROOT / "docs/images/accuracy.svg"
_TABLE = re.compile(r"(?s)(?<=<!-- runs -->\n).*?(?=\n<!-- runs -->)")
_HEADER = "| data | model | images | optimizer | AP | AP50 | minutes |\n|-|-|-|-|-|-|-|\n"
_VOC, _TUNING = "voc2007_small", "voc2007_small, train → val"
_PEER, _OURS, _PAPERS = "effdet", "mrfpn_plus_d0", ("mrfpn_d0", "efficientdet_d0")
_TUNING_RATES, _PAPERS_OPTIMIZER = (0.001, 0.002, 0.004, 0.008), "adamw 0.004"
_SMALL_SET_OPTIMIZERS = (
    *(f"adamw {rate}" for rate in (0.004, 0.008, 0.016)),
    *(f"sgd {rate}" for rate in (0.03, 0.1, 0.3)),
)
_OUR_IMAGES = (4_000, 5_600, 7_504, 15_000, 30_000)
_WEIGHTS = "timm/tf_efficientnet_b0.ns_jft_in1k"
_BATCH = 8
_ON_GPU = "GPU"  # in place of the minutes


class Job(NamedTuple):
    data: str
    model: str
    images: int
    optimizer: str = ""  # and its rate. Empty: the config's own

    @property
    def name(self) -> str:
        return f"{self.data} | {self.model} | {self.images:,} | {self.optimizer}"


def _measured() -> dict[str, list[str]]:
    rows = (line[2:-2].split(" | ") for line in _TABLE.findall(_PAGE.read_text())[0].splitlines())
    return {" | ".join(row[:4]): row[4:] for row in rows if re.match(r"\d", "".join(row[4:5]))}


def _jobs(measured: dict[str, list[str]]) -> list[Job]:
    tuning = [Job(_TUNING, _PEER, 6_000, f"adamw {rate}") for rate in _TUNING_RATES]
    jobs = [*tuning, *(Job(_VOC, _OURS, images) for images in _OUR_IMAGES)]
    if tried := [job for job in tuning if job.name in measured]:
        # The tuning runs are short, which favours high rates, so the peer also gets its second.
        best = sorted(tried, key=lambda job: -float(measured[job.name][0]))[:2]
        full = {job: Job(_VOC, _PEER, 30_000, job.optimizer) for job in tried}
        jobs += [run for job, run in full.items() if job in best or run.name in measured]
        jobs += [Job(_VOC, x, n, _PAPERS_OPTIMIZER) for x in _PAPERS for n in (15_000, 30_000)]
    for data in ("bccd", "chess", "aquarium"):
        jobs.append(Job(data, _OURS, 2_400))
        jobs += [Job(data, _PEER, 2_400, optimizer) for optimizer in _SMALL_SET_OPTIMIZERS]
    return jobs


def _jobs_left(pattern: str) -> list[Job]:
    measured = _measured()
    return [x for x in _jobs(measured) if x.name not in measured and re.search(pattern, x.name)]


def _run(job: Job, args: argparse.Namespace, scratch: Path) -> list[str]:
    settings: dict[str, object] = {
        "data.source": str(args.data.resolve() / job.data.partition(",")[0]),
        "data.image_size": 256,
        "train.batch_size": _BATCH,
        "train.steps": job.images // _BATCH,
    }
    if job.data == _TUNING:
        settings |= {"data.train_split": "train", "data.eval_split": "val"}
    if job.data == _VOC:
        settings["eval.every"] = 0  # as the peer, it is scored once
    if job.optimizer:
        name, rate = job.optimizer.split()
        settings |= {"train.optimizer": name, "train.learning_rate": float(rate)}
    result, device = scratch / "eval.json", "cuda" if args.gpu else "cpu"
    environment = os.environ | {"JAX_PLATFORMS": device, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if job.model == _PEER:
        command = [args.peer_python, "-m", "benchmarks.peer_accuracy"]
        command += [json.dumps(settings), str(result), f"--device={device}"]
    else:
        command = [sys.executable, "-m", "mrfpn_jax.main", f"--config={job.model}"]
        command += [f"--workdir={scratch}", *(f"--config.{k}={v}" for k, v in settings.items())]
    # A timed run finds only the downloaded weights in its caches.
    environment.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    environment["HF_HUB_OFFLINE"] = "1"
    if not args.gpu:
        environment["XDG_CACHE_HOME"] = str(scratch / "cache")
    started = time.perf_counter()
    subprocess.run(command, cwd=_ROOT, env=environment, check=True)
    minutes, report = (time.perf_counter() - started) / 60, json.loads(result.read_text())
    scores = (f"{100 * report[key]:.1f}" for key in ("AP", "AP50"))
    return [*scores, _ON_GPU if args.gpu else f"{minutes:.1f}"]


def _write(measured: dict[str, list[str]]) -> None:
    jobs = _jobs(measured)
    rows = (f"| {' | '.join([job.name, *measured.get(job.name, [''] * 3)])} |\n" for job in jobs)
    _PAGE.write_text(_TABLE.sub(_HEADER + "".join(rows), _PAGE.read_text()))
    curves: dict[str, list[tuple[float, float]]] = {}
    for job in jobs:
        if job.data == _VOC and job.name in measured and measured[job.name][2] != _ON_GPU:
            # A run takes as long at any rate.
            rates = (measured[x.name] for x in jobs if x[:3] == job[:3] and x.name in measured)
            point = float(measured[job.name][2]), max(float(figures[0]) for figures in rates)
            curves.setdefault(job.model, []).append(point)
    title, lines = "AP on VOC 2007, at 256²", ((name, np.array(x)) for name, x in curves.items())
    if plot := chart(title, "minutes of one CPU core, for the whole run", lines):
        _PLOT.write_text(svg(plot))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the test data")
    parser.add_argument("--only", default="", help="a pattern that a row of the table must match")
    parser.add_argument("--gpu", type=int, metavar="N", help="N runs at a time share it, untimed")
    parser.add_argument("--peer-python", default=PEER_PYTHON)
    args, writing = parser.parse_args(), threading.Lock()
    for file in ("config.json", "model.safetensors"):
        download(_WEIGHTS, file, "Both sides start from it.")

    def record(job: Job) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            figures = _run(job, args, Path(scratch))
        with writing:  # read again, since another run may have added a row
            _write(_measured() | {job.name: figures})

    while jobs := _jobs_left(args.only):
        tuning = [job for job in jobs if job.data == _TUNING]  # it sets the rate of others
        with ThreadPoolExecutor(args.gpu or 1) as pool:
            list(pool.map(record, tuning or jobs))
    _write(_measured())


if __name__ == "__main__":
    main()
