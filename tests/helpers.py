import contextlib
import hashlib
import io
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

ROOT = Path(__file__).parents[1]
COMMAND = (sys.executable, "-m", "mrfpn_jax.main")


def flags(settings):
    return [f"--config.{key}={value}" for key, value in settings.items()]


def cli(*arguments, status=0, env=None):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stderr[-3000:]
    assert "Traceback" not in done.stderr
    return done


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def digests(folder):
    return {p: hashlib.sha256(p.read_bytes()).digest() for p in folder.rglob("*") if p.is_file()}


def read_json(path):
    return json.loads(Path(path).read_text())


def read_metrics(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def relative_error(ours, theirs):
    return np.linalg.norm(np.asarray(ours) - theirs) / np.linalg.norm(theirs)


def random_boxes(random, count, side=100):
    corners = random.uniform(0, side * 0.7, (count, 2))
    sizes = random.uniform(side * 0.05, side * 0.3, (count, 2))
    return np.concatenate([corners, corners + sizes], 1).astype(np.float32)


def fixed_priorities(count):
    """Anchors are drawn from all over. Proposals go in order, where near ties matter least."""
    places = np.arange(count)
    return (2**20 - (places * 611_953 % 2**20 if count > 5000 else places)).astype("f")


def plain_iou(a, b):
    overlap = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return overlap / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - overlap)


def pycocotools_figures(truth_file, detections_file, kind="bbox"):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(truth_file)
        truth.dataset.setdefault("info", {})
        evaluation = COCOeval(truth, truth.loadRes(str(detections_file)), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats.tolist()
