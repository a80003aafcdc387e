"""effdet with its own data pipeline: a whole run on VOC, or its loader alone."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from effdet import DetBenchPredict, DetBenchTrain, EfficientDet, get_efficientdet_config
from effdet.data import DetectionDatset, create_loader
from effdet.data.parsers import CocoParserCfg, VocParserCfg, create_parser
from effdet.data.transforms import Compose, ImageToNumpy, RandomFlip, RandomResizePad, ResizePad
from effdet.evaluator import PascalEvaluator
from timm.utils import ModelEmaV3

from benchmarks.peer_worker import keep_memory


def _loader(
    dataset: DetectionDatset, size: int, batch: int, zoom: tuple[float, ...] | None, workers: int
) -> Any:
    """With a `zoom`, for training. Its prefetcher is left out, since that needs CUDA."""
    steps = [ResizePad(size)]
    if zoom:
        steps = [RandomFlip(), RandomResizePad(size, zoom, interpolation="bilinear")]
    return create_loader(
        dataset,
        size,
        batch,
        is_training=bool(zoom),
        use_prefetcher=False,
        num_workers=workers,
        transform_fn=Compose([*steps, ImageToNumpy()]),
    )


def loading(folder: str, size: int, batch: int, epochs: int) -> float:
    """Images a second, in this process. Anchors are not labelled here, as ours are not."""
    torch.set_num_threads(1)
    labels = CocoParserCfg(f"{folder}/annotations/instances_train2017.json")
    dataset = DetectionDatset(Path(folder, "train2017"), create_parser("coco", cfg=labels))
    loader, started = _loader(dataset, size, batch, (0.1, 2.0), 0), time.perf_counter()
    count = sum(len(images) for _ in range(epochs) for images, _ in loader)
    return count / (time.perf_counter() - started)


def whole_run(folder: str, size: int, batch: int, epochs: int, workdir: str) -> float:
    """D0 from ImageNet weights, with AdamW, a cosine and EMA. Returns VOC's mAP."""

    def split(name: str) -> DetectionDatset:
        files = f"{folder}/ImageSets/Main/{name}.txt", f"{folder}/Annotations/%s.xml", "%s.jpg"
        parser = create_parser("voc", cfg=VocParserCfg(*files))
        return DetectionDatset(Path(folder, "JPEGImages"), parser)

    def standardised(images: torch.Tensor) -> torch.Tensor:
        pixels = images.contiguous(memory_format=torch.channels_last)
        return (pixels - mean[:, None, None]) / std[:, None, None]

    torch.manual_seed(0)
    mean, std = 255 * torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    config = get_efficientdet_config("efficientdet_d0")
    config.update(image_size=(size, size), num_classes=20)
    model = EfficientDet(config).to(memory_format=torch.channels_last)
    loader = _loader(split("trainval"), size, batch, (0.8, 1.3), 1)
    bench, steps = DetBenchTrain(model).train(), epochs * len(loader)
    average = ModelEmaV3(model, 1 - 20 / steps, foreach=True)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=4e-5, fused=True)
    rate = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1e-3, steps, pct_start=0.1, div_factor=10, cycle_momentum=False
    )
    for _ in range(epochs):
        for images, targets in loader:
            optimizer.zero_grad()
            bench(standardised(images), targets)["loss"].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0, foreach=True)
            optimizer.step()
            rate.step()
            average.update(model)
    Path(workdir).mkdir()
    torch.save([x.state_dict() for x in (model, average, optimizer)], Path(workdir, "last.pt"))

    test, predict = split("test"), DetBenchPredict(average.module).eval()
    vars(np).update(float_=np.float64, NAN=np.nan)  # effdet's scorer needs NumPy 1's names
    evaluator = PascalEvaluator(test)
    with torch.inference_mode():
        for images, targets in _loader(test, size, batch, None, 1):
            evaluator.add_predictions(predict(standardised(images), targets), targets)
    return float(evaluator.evaluate())


if __name__ == "__main__":
    keep_memory()
    task: Any = {"loading": loading, "whole_run": whole_run}[sys.argv[1]]
    print(task(*json.loads(sys.argv[2])))
