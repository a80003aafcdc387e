"""Times ours and effdet on the CPU, taking turns in one run, and prints a Markdown table."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.worker import Job

JOBS = (
    Job("train", 0, 256, 8, 90),
    Job("train", 1, 640, 2, 90),
    Job("train", 0, 384, 4, 1),
    Job("predict", 0, 256, 1, 90),
    Job("predict", 1, 640, 1, 90),
    Job("predict", 0, 256, 8, 90),
    Job("predict", 2, 768, 2, 20),
)
_ROOT = Path(__file__).parents[1]
_RUNS_PER_TURN = 3
# Our trainer has glibc keep freed memory. This gives effdet the same, and the faster of its
# two forms is the one that counts.
_KEEP_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
}


def measure(job: Job, peer_python: str, rounds: int) -> dict[str, dict[str, Any]]:
    sides = {
        "effdet": (peer_python, "peer", {}),
        "effdet, keeping memory": (peer_python, "peer", _KEEP_MEMORY),
        "efficientdet": (sys.executable, "ours", {"JAX_PLATFORMS": "cpu"}),
        "mrfpn": (sys.executable, "ours", {"JAX_PLATFORMS": "cpu"}),
    }
    workers: dict[str, Any] = {}
    results = {}
    with ExitStack() as stack:
        weights = Path(stack.enter_context(tempfile.TemporaryDirectory()), "effdet.safetensors")
        for name, (python, module, env) in sides.items():
            command = [python, "-m", f"benchmarks.{module}", json.dumps(job), str(weights), name]
            pipe = subprocess.PIPE
            process = subprocess.Popen(
                command, 1, None, pipe, pipe, cwd=_ROOT, env=os.environ | env, text=True
            )
            workers[name] = stack.enter_context(process)
            results[name] = {**json.loads(workers[name].stdout.readline()), "seconds": []}
        for _ in range(rounds):
            for name, worker in workers.items():
                time.sleep(0.2)  # until the last worker's threads stop spinning
                print(_RUNS_PER_TURN, file=worker.stdin, flush=True)
                turn = json.loads(worker.stdout.readline())
                results[name] |= {**turn, "seconds": results[name]["seconds"] + turn["seconds"]}
    return results


def rows(job: Job, results: dict[str, dict[str, Any]]) -> list[str]:
    medians = {name: statistics.median(result["seconds"]) for name, result in results.items()}
    peer = min(median for name, median in medians.items() if name.startswith("effdet"))
    title = f"{job.task} D{job.size}, {job.side}², batch {job.batch}, K = {job.classes}"
    lines: list[str] = []
    for name, result in results.items():
        low, _, high = statistics.quantiles(result["seconds"])
        compiled = f"{result['compile_seconds']:.1f}" if "compile_seconds" in result else ""
        lines.append(
            f"| {'' if lines else title} | {name} "
            f"| {1000 * medians[name]:.1f} ({1000 * low:.0f} to {1000 * high:.0f}) "
            f"| {peer / medians[name]:.2f} | {result['peak_bytes'] / 1e9:.2f} | {compiled} |"
        )
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=str(_ROOT / ".venv-peers/bin/python"))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--job", action="append", help="TASK,SIZE,SIDE,BATCH,CLASSES, as in train,0,256,8,90"
    )
    args = parser.parse_args()
    chosen = [
        Job(task, *map(int, rest)) for task, *rest in (job.split(",") for job in args.job or ())
    ]
    print("| job | model | ms: median (quartiles) | speed | peak GB | compile s |\n|-|-|-|-|-|-|")
    for job in chosen or JOBS:
        print("\n".join(rows(job, measure(job, args.peer_python, args.rounds))), flush=True)


if __name__ == "__main__":
    main()
