"""Times reading, auditing and scoring beside pycocotools, and training on large photos.

Every figure is of a whole process, from its start to its exit.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import generated

_MAIN = ("-m", "mrfpn_jax.main")
_LOAD = "import sys; from pycocotools.coco import COCO; COCO(sys.argv[1])"
_CATALOG = "import sys; from mrfpn_jax.data.catalog import Catalog; Catalog(sys.argv[1])"
_BEFORE_A_RUN = """
import sys, mrfpn_jax
from mrfpn_jax.commands.resolve import load_data
from mrfpn_jax.config.validation import validated
from mrfpn_jax.runs import Workdir
config = mrfpn_jax.get_config("mrfpn_d1")
config.data.source = sys.argv[1]
load_data(validated(config), Workdir("unused"), None)
"""
_SCORE = """
import sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
truth = COCO(sys.argv[1])
evaluation = COCOeval(truth, truth.loadRes(sys.argv[2]), "bbox")
evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
print(evaluation.stats.tolist())
"""


class Cost(NamedTuple):
    seconds: float
    gigabytes: float
    last_line: str


class Bench:
    def __init__(self, folder: Path, rounds: int) -> None:
        self.folder, self._rounds = folder, rounds

    def run(self, *arguments: object, cold: bool = True) -> Cost:
        """`cold` empties our cache first. The operating system's stays warm for both sides."""
        if cold:
            shutil.rmtree(self.folder / "cache/mrfpn_jax/data", ignore_errors=True)
        env = os.environ | {"XDG_CACHE_HOME": str(self.folder / "cache")}
        started, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{command} failed")
        return Cost(
            time.perf_counter() - started,
            usage.ru_maxrss * 1024 / 1e9,
            output.strip().rpartition("\n")[2],
        )

    def compare(self, title: str, jobs: dict[str, tuple[object, ...]]) -> dict[str, Cost]:
        """Takes turns. A job named "again" keeps the cache of the one before it."""
        costs: dict[str, list[Cost]] = {name: [] for name in jobs}
        for _ in range(self._rounds):
            for name, arguments in jobs.items():
                costs[name].append(self.run(*arguments, cold="again" not in name))
        print(f"\n| {title} | seconds: median (range) | peak GB |\n|-|-|-|")
        for name, runs in costs.items():
            seconds = [cost.seconds for cost in runs]
            spread = f"{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"
            print(f"| {name} | {spread} | {max(cost.gigabytes for cost in runs):.2f} |", flush=True)
        return {name: runs[-1] for name, runs in costs.items()}


def _apart(function: Any, *arguments: Any) -> Any:
    """In another process, since a child's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def index(bench: Bench) -> None:
    for images, objects in ((11_800, 86_000), (118_000, 860_000)):
        root = bench.folder / f"coco{images}"
        file = _apart(generated.write_coco, root, "train2017", images, objects, True)
        _apart(generated.write_coco, root, "val2017", images // 24, objects // 24, True)
        time.sleep(3)  # files are cached only once they have been still for a while
        read = ("-c", f"{_CATALOG}.as_read('train2017')", root)
        audit = ("-c", _BEFORE_A_RUN, root)
        jobs = {
            "index": read,
            "index again": read,
            "index and audit": audit,
            "index and audit again": audit,
        }
        title = f"{images:,} images, {objects:,} objects, {file.stat().st_size / 1e6:.0f} MB"
        bench.compare(title, {"pycocotools": ("-c", _LOAD, file), **jobs})


def score(bench: Bench) -> None:
    from mrfpn_jax.evaluation.coco import METRICS

    for images in (500, 5000):
        root = bench.folder / f"score{images}"
        truth = _apart(generated.write_coco, root, "val2017", images, images * 7, False)
        _apart(generated.write_detections, truth, found := root / "found.json", 100)
        jobs = {
            "pycocotools": ("-c", _SCORE, truth, found),
            "score": (*_MAIN, "score", truth, found, "--json"),
        }
        costs = bench.compare(f"{images:,} images, 100 detections each", dict(jobs))
        theirs, ours = (json.loads(cost.last_line) for cost in costs.values())
        gap = max(abs(ours[name] - value) for name, value in zip(METRICS, theirs, strict=True))
        print(f"\nAP {ours['AP']:.4f}; the twelve figures differ by at most {gap:.1g}")


def photos(bench: Bench) -> None:
    print("\n| 100 photos | images a second | waiting for data | whole run, seconds |\n|-|-|-|-|")
    settings = {
        "data.image_size": 256,
        "model.pretrained": False,
        "train.batch_size": 8,
        "train.steps": 60,
    }
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    # The first run only fills the compile cache.
    for number, (height, width, suffix) in enumerate(
        ((480, 640, "jpg"), (480, 640, "jpg"), (3024, 4032, "jpg"), (3024, 4032, "heic"))
    ):
        root, run = bench.folder / f"photos{number}", bench.folder / f"run{number}"
        _apart(generated.write_photos, root, 100, height, width, suffix)
        cost = bench.run(
            *_MAIN, "--config=mrfpn_d0", f"--config.data.source={root}", *flags, f"--workdir={run}"
        )
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        speed, waiting = (
            statistics.mean(x[key] for x in lines)
            for key in ("images_per_second", "data_wait_share")
        )
        if number:
            print(
                f"| {width}x{height} {suffix} | {speed:.1f} | {waiting:.1%} | {cost.seconds:.0f} |",
                flush=True,
            )


def main() -> None:
    parts = {part.__name__: part for part in (index, score, photos)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=parts)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in args.part or parts:
            parts[name](Bench(Path(folder), args.rounds))


if __name__ == "__main__":
    main()
