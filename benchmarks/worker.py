"""What both sides of a benchmark share: the job, its inputs, and how a worker takes turns."""

import json
import re
import resource
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

OBJECT_SLOTS = 96  # COCO's padded maximum


class Job(NamedTuple):
    task: str  # "train" or "predict"; for a part, forward and backward or forward alone
    model: str  # d0 to d3; a config's name; a backbone; or mgconv
    height: int
    width: int
    batch: int
    classes: int  # for mgconv, its input channels
    objects: int = 8  # in each image: COCO's mean

    @property
    def peer(self) -> str:
        if re.fullmatch(r"d\d", self.model):
            return "effdet"
        if self.model.endswith("fpn"):
            return "torchvision"
        return "torch" if self.model == "mgconv" else "timm"


def read_arguments() -> tuple[Job, str, str]:
    """The job, the file that carries the peer's weights to us, and this worker's variant."""
    return Job(*json.loads(sys.argv[1])), sys.argv[2], sys.argv[3]


def inputs(job: Job) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """uint8 NHWC images, with xyxy boxes and labels from 0."""
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (job.batch, job.height, job.width, 3), np.uint8)
    corners = random.uniform(0, 0.5, (job.batch, job.objects, 2))
    boxes = np.concatenate([corners, corners + random.uniform(0.05, 0.5, corners.shape)], 2)
    labels = random.integers(0, job.classes, (job.batch, job.objects), np.int32)
    return images, (boxes * np.tile((job.width, job.height), 2)).astype(np.float32), labels


def serve(run: Callable[[], object], **about: Any) -> None:
    """Warms up and reports `about`. Then each line of stdin asks for that many timed runs."""

    def timed() -> float:
        started = time.perf_counter()
        run()
        return time.perf_counter() - started

    run()
    print(json.dumps(about | {"warm_seconds": timed()}), flush=True)
    for line in sys.stdin:
        seconds = [timed() for _ in range(int(line))]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps({"seconds": seconds, "peak_bytes": peak}), flush=True)
