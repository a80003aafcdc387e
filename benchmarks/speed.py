"""Times ours and the peers on the CPU, taking turns in one run, and prints a Markdown table."""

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

_SMALL, _FULL = (512, 512), (800, 1344)
JOBS = {
    "efficientdet": (
        Job("train", "d0", 256, 256, 8, 90),
        Job("train", "d1", 640, 640, 2, 90),
        Job("train", "d0", 384, 384, 4, 1),
        Job("predict", "d0", 256, 256, 1, 90),
        Job("predict", "d1", 640, 640, 1, 90),
        Job("predict", "d0", 256, 256, 8, 90),
        Job("predict", "d2", 768, 768, 2, 20),
    ),
    "resnet": (
        Job("train", "fcos_r50_fpn", *_SMALL, 2, 91),
        Job("train", "fcos_r50_fpn", *_FULL, 2, 91),
        Job("train", "fcos_r50_mgfpn", *_SMALL, 2, 91),
        Job("train", "retinanet_r50_fpn", 384, 640, 3, 20),
        Job("predict", "fcos_r50_fpn", *_FULL, 1, 91),
        Job("predict", "fcos_r50_mgfpn", *_FULL, 1, 91),
        Job("predict", "retinanet_r50_fpn", 384, 640, 3, 20),
    ),
    "rcnn": (
        Job("train", "faster_rcnn_r50_fpn", *_FULL, 2, 90),
        Job("train", "mask_rcnn_r50_fpn", *_FULL, 2, 90),
        # So many objects fill all 128 slots for positives, on both sides.
        Job("train", "mask_rcnn_r50_fpn", 384, 512, 2, 20, objects=128),
        Job("predict", "faster_rcnn_r50_fpn", *_FULL, 1, 90),
        Job("predict", "mask_rcnn_r50_fpn", *_FULL, 1, 90),
    ),
    "mgconv": tuple(
        Job("train", "mgconv", height >> level, width >> level, 2, 64 << level)
        for height, width in (_SMALL, _FULL)
        for level in (3, 4, 5)
    ),
    "resnext": tuple(
        Job(task, model, *_SMALL, 2, 0)
        for task in ("train", "predict")
        for model in ("resnext101_32x8d", "resnext101_64x4d")
    ),
}
_ROOT = Path(__file__).parents[1]
_RUNS_PER_TURN, _SLOW_SECONDS = 3, 1.0  # a slow job has one run a turn
# Our trainer has glibc keep freed memory. This gives a peer the same, and the faster of its
# two forms is the one that counts.
_KEEP_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
}


def measure(job: Job, peer_python: str, rounds: int) -> dict[str, dict[str, Any]]:
    peer = "peer_effdet" if job.peer == "effdet" else "peer_torch"
    ours = ("efficientdet", "mrfpn") if job.peer == "effdet" else ("ours",)
    sides = {
        job.peer: (peer_python, peer, {}),
        f"{job.peer}, keeping memory": (peer_python, peer, _KEEP_MEMORY),
        **dict.fromkeys(ours, (sys.executable, "ours", {"JAX_PLATFORMS": "cpu"})),
    }
    workers: dict[str, Any] = {}
    results = {}
    with ExitStack() as stack:
        weights = Path(stack.enter_context(tempfile.TemporaryDirectory()), "peer.safetensors")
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
                runs = _RUNS_PER_TURN if results[name]["warm_seconds"] < _SLOW_SECONDS else 1
                print(runs, file=worker.stdin, flush=True)
                turn = json.loads(worker.stdout.readline())
                results[name] |= {**turn, "seconds": results[name]["seconds"] + turn["seconds"]}
    return results


def rows(job: Job, results: dict[str, dict[str, Any]]) -> list[str]:
    medians = {name: statistics.median(result["seconds"]) for name, result in results.items()}
    peer = min(median for name, median in medians.items() if name.startswith(job.peer))
    title = f"{job.task} {job.model}, {job.height}x{job.width}, batch {job.batch}"
    title += {"timm": "", "torch": f", {job.classes} channels"}.get(
        job.peer, f", K = {job.classes}"
    )
    title += f", {job.objects} objects" if job.objects != Job._field_defaults["objects"] else ""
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
    parser.add_argument("--set", action="append", choices=JOBS, help="only these jobs")
    parser.add_argument(
        "--job",
        action="append",
        help="TASK,MODEL,HEIGHT,WIDTH,BATCH,CLASSES: train,d0,256,256,8,90",
    )
    args = parser.parse_args()
    chosen = [
        Job(task, model, *map(int, rest))
        for task, model, *rest in (job.split(",") for job in args.job or ())
    ]
    chosen += [job for name in args.set or (() if chosen else JOBS) for job in JOBS[name]]
    print("| job | model | ms: median (quartiles) | speed | peak GB | compile s |\n|-|-|-|-|-|-|")
    for job in chosen:
        print("\n".join(rows(job, measure(job, args.peer_python, args.rounds))), flush=True)


if __name__ == "__main__":
    main()
