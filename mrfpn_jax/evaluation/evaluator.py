"""One evaluator for every detector: detect, score, write."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec
from ml_collections import ConfigDict

from mrfpn_jax.console import progress
from mrfpn_jax.data.loader import batches, evaluation_examples
from mrfpn_jax.data.orientation import INVERSE, turn_boxes
from mrfpn_jax.data.records import Split
from mrfpn_jax.devices import BATCH_AXIS, Devices
from mrfpn_jax.evaluation.coco import METRICS
from mrfpn_jax.evaluation.results import Results, coco_results, write_voc_submission
from mrfpn_jax.evaluation.scores import scores
from mrfpn_jax.files import write_json
from mrfpn_jax.models.detectors.base import Detector
from mrfpn_jax.structures import Detections, Tensor, Tree

EVAL_FILE, DETECTIONS_FILE, SUBMISSION_FILE = "eval.json", "detections.json", "voc_results.tar.gz"
# Boxes are rounded to this many steps a pixel, which JSON holds exactly: what we score is
# what we write.
_PIXEL_STEPS = 128


def jit_detect(detector: Detector, devices: Devices) -> Any:
    """(variables, images, sizes) to detections. Each device works on its own images alone."""

    def detect(variables: Tree, images: Tensor, sizes: Tensor) -> Any:
        return detector.apply(variables, images, sizes, method="detect")

    split, whole = PartitionSpec(BATCH_AXIS), PartitionSpec()
    per_device = jax.shard_map(
        detect, mesh=devices.mesh, in_specs=(whole, split, split), out_specs=split, check_vma=False
    )
    return jax.jit(per_device, compiler_options=devices.compiler_options)


class Evaluator:
    """`split` must start with the detector's `class_count` classes: see `Split.with_classes`."""

    def __init__(
        self,
        detector: Detector,
        class_count: int,
        split: Split,
        config: ConfigDict,
        devices: Devices,
    ) -> None:
        self.split, self._config, self._devices = split, config, devices
        self._detect = jit_detect(detector, devices)
        wanted = min(config.eval.batch_size or config.train.batch_size, len(split))
        self._batch_size = -(-wanted // devices.count) * devices.count
        # A class that the split has no id for can be neither scored nor written.
        ids = (split.class_ids or ())[:class_count]
        self._reported = [label for label, class_id in enumerate(ids) if class_id is not None]

    def detect(self, variables: Tree) -> tuple[Results, np.ndarray]:
        """The detections, and which images could be read. The others are not scored."""
        data, count = self._config.data, len(self.split)
        examples = evaluation_examples(self.split, data.image_size, self._batch_size)
        outputs: list[tuple[Detections, Tensor, Tensor]] = []
        variables = self._devices.replicate(variables)
        with (
            self._devices.reusing_memory(),
            batches(examples, self._batch_size, self._devices.shard, data.threads) as stream,
            progress(desc="Evaluating", total=count, unit="image", leave=False) as bar,
        ):
            for images, sizes, positions in stream:
                outputs.append((self._detect(variables, images, sizes), sizes, positions))
                # Fetch the batch before, while the device works on this one.
                outputs[-2:-1] = jax.device_get(outputs[-2:-1])
                bar.update(int((np.asarray(positions) >= 0).sum()))
        found, sizes, positions = jax.tree.map(lambda *parts: np.concatenate(parts), *outputs)
        in_order = np.argsort(positions)[-count:]
        found, sizes = jax.tree.map(lambda x: x[in_order], (found, sizes))
        readable = sizes.all(1)
        kept = found.valid & np.isin(found.labels, self._reported) & readable[:, None]
        image, turns = np.nonzero(kept)[0], self.split.turns
        upright = self.split.upright_sizes[image]
        boxes = found.boxes[kept] * np.tile((upright / sizes[image])[:, ::-1], 2)
        boxes = turn_boxes(boxes, upright, INVERSE[turns[image]])
        results = Results(
            image=image,
            boxes=np.round(boxes * _PIXEL_STEPS) / _PIXEL_STEPS,
            scores=found.scores[kept].astype(np.float64).round(7),
            labels=found.labels[kept],
        )
        return results, readable

    def score(
        self, results: Results, readable: np.ndarray, step: int, weights: str, trained_on: int = 0
    ) -> dict[str, Any]:
        """The contents of `eval.json`. `trained_on` counts the images that the model has seen."""
        split = self.split.keeping(readable)
        results = results._replace(image=(np.cumsum(readable) - 1)[results.image])
        report = {
            "step": step,
            "weights": weights,
            "pretrained": self._config.model.pretrained,
            "split": split.name,
            "images": len(split),
            "unreadable_images": len(self.split) - len(split),
            "training_images": trained_on,
            "labelled": split.labelled,
        }
        if not split.labelled:
            submission = {"submission": SUBMISSION_FILE} if split.voc_year else {}
            return {**report, **dict.fromkeys(METRICS), "per_class": {}, **submission}
        return report | scores(results, split, self._config.eval)

    def write(self, results: Results, report: dict[str, Any], folder: Path) -> None:
        write_json(folder / DETECTIONS_FILE, coco_results(results, self.split), indent=None)
        if "submission" in report:
            write_voc_submission(results, self.split, folder / SUBMISSION_FILE)
        write_json(folder / EVAL_FILE, report)
