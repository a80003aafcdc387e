import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import cv2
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


def plain_iou(a, b):
    overlap = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return overlap / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - overlap)


def pycocotools_figures(truth_file, detections_file):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(truth_file)
        truth.dataset.setdefault("info", {})
        evaluation = COCOeval(truth, truth.loadRes(str(detections_file)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats.tolist()


def write_voc(root, splits, size=(60, 80)):
    """`splits` maps a split to {image id: [(name, xmin, ymin, xmax, ymax, difficult)] or None}."""
    for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for split, images in splits.items():
        (root / f"ImageSets/Main/{split}.txt").write_text("".join(f"{name}\n" for name in images))
        for name, objects in images.items():
            cv2.imwrite(str(root / f"JPEGImages/{name}.jpg"), np.full((*size, 3), 99, np.uint8))
            if objects is None:
                continue
            elements = "".join(
                f"<object><name>{label}</name><pose>Left</pose><truncated>0</truncated>"
                f"<difficult>{difficult}</difficult><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>"
                f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
                for label, x0, y0, x1, y1, difficult in objects
            )
            (root / f"Annotations/{name}.xml").write_text(
                f"<annotation><size><width>{size[1]}</width><height>{size[0]}</height></size>"
                f"{elements}</annotation>"
            )
    return root


def write_devkit(root):
    """Both challenge years, with 2012's test labels private."""
    cat, dog = [("cat", 11, 21, 50, 55, 0)], [("dog", 1, 1, 80, 60, 0), ("cat", 5, 5, 30, 30, 1)]
    for year, prefix in ((2007, "00000"), (2012, "2008_00000")):
        train, val = {f"{prefix}1": cat, f"{prefix}2": dog}, {f"{prefix}3": dog}
        test = {f"{prefix}{n}": dog if year == 2007 else None for n in (4, 5)}
        splits = {"train": train, "val": val, "trainval": train | val, "test": test}
        write_voc(root / f"VOC{year}", splits)
    return root
