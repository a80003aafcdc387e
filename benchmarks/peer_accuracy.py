"""Trains and scores effdet's D0. Run it where the peers are installed.

It takes our loader, which is faster than its own, and our scorer. The model, the targets, the
losses and the NMS are effdet's.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from effdet import DetBenchPredict, DetBenchTrain, EfficientDet, get_efficientdet_config
from effdet.anchors import AnchorLabeler, Anchors
from tqdm import tqdm

from benchmarks.peer_worker import keep_memory
from mrfpn_jax.config.defaults import efficientdet
from mrfpn_jax.config.derived import derive_schedule
from mrfpn_jax.config.keys import assign
from mrfpn_jax.config.validation import validated
from mrfpn_jax.data.augment import Augmentation
from mrfpn_jax.data.catalog import Catalog
from mrfpn_jax.data.loader import TrainingImages, batches, evaluation_examples
from mrfpn_jax.data.partition import partition
from mrfpn_jax.data.plan import Plan
from mrfpn_jax.data.records import Split
from mrfpn_jax.evaluation.results import Results
from mrfpn_jax.evaluation.scores import scores
from mrfpn_jax.structures import Batch

_MEAN_AND_STD = 255 * torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def _standardised(canvases: np.ndarray, sizes: np.ndarray, device: str) -> torch.Tensor:
    """Channels-last. The padding is 0, as effdet's fill with the mean colour makes it."""
    mean, std = _MEAN_AND_STD.to(device)
    pixels = (torch.as_tensor(canvases, device=device) - mean) / std
    for image, (height, width) in zip(pixels, sizes, strict=True):
        image[height:], image[:, width:] = 0, 0
    return pixels.permute(0, 3, 1, 2)


def _model(config: Any, classes: int) -> EfficientDet:
    settings = get_efficientdet_config("tf_efficientdet_d0")
    settings.update(
        image_size=config.data.image_size,
        num_classes=classes,
        backbone_name="tf_efficientnet_b0.ns_jft_in1k",
        backbone_args={"drop_path_rate": config.model.stochastic_depth},
    )
    model = EfficientDet(settings).to(memory_format=torch.channels_last)
    for layer in model.modules():  # with its own 0.01, a short run ends on stale statistics
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1 - config.model.bn_momentum
    return model


def _targets(batch: Batch, labeler: AnchorLabeler, device: str) -> dict[str, torch.Tensor]:
    """Anchors are matched on the host, as effdet's training script does by default."""
    classes, boxes, positives = labeler.batch_label_anchors(
        torch.as_tensor(batch.boxes[..., [1, 0, 3, 2]]),
        torch.as_tensor(np.where(batch.valid, batch.labels + 1, -1)).float(),
    )
    targets = {"label_num_positives": positives}
    for level, of_level in enumerate(zip(classes, boxes, strict=True)):
        targets[f"label_cls_{level}"], targets[f"label_bbox_{level}"] = of_level
    return {name: x.to(device, non_blocking=True) for name, x in targets.items()}


def _train(model: EfficientDet, split: Split, config: Any, device: str) -> None:
    train, data = config.train, config.data
    groups = [
        {"params": [w for w in model.parameters() if (w.ndim > 1) == kind], "weight_decay": decay}
        for kind, decay in ((True, train.weight_decay), (False, 0))
    ]
    optimizer = (
        torch.optim.AdamW(groups, fused=True)
        if train.optimizer == "adamw"
        else torch.optim.SGD(groups, momentum=train.momentum, fused=True)
    )
    rate = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        train.learning_rate,
        train.steps,
        pct_start=0.1,
        div_factor=10,
        cycle_momentum=False,
    )
    plan = Plan(split.upright_sizes, data.image_size, train.batch_size, config.seed, train.steps)
    images = TrainingImages(split, data.image_size, Augmentation(data.scale_range, data.flip))
    examples = images.examples(plan.draws(), split.objects.most_in_an_image())
    bench = DetBenchTrain(model, create_labeler=False).to(device).train()
    labeler = AnchorLabeler(Anchors.from_config(model.config), model.config.num_classes)
    with batches(examples, train.batch_size, lambda batch: batch, threads=1) as stream:
        for batch in tqdm(stream, total=train.steps, mininterval=10):
            targets = _targets(batch, labeler, device)
            optimizer.zero_grad()
            bench(_standardised(batch.images, batch.sizes, device), targets)["loss"].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip_norm, foreach=True)
            optimizer.step()
            rate.step()


@torch.inference_mode()
def _detect(model: EfficientDet, split: Split, config: Any, device: str) -> Results:
    bench = DetBenchPredict(model).to(device).eval()
    batch_size, parts = config.train.batch_size, []
    examples = evaluation_examples(split, config.data.image_size, batch_size)
    with batches(examples, batch_size, lambda batch: batch, threads=1) as stream:
        for canvases, sizes, positions in stream:
            found = bench(_standardised(canvases, sizes, device)).cpu().numpy()
            for rows, size, position in zip(found, sizes, positions, strict=True):
                if position >= 0:
                    rows = rows[rows[:, 4] > 0]
                    limit, whole = np.tile(size[::-1], 2), np.tile(split.sizes[position][::-1], 2)
                    boxes = rows[:, :4].clip(0, limit) * whole / limit
                    labels = rows[:, 5].astype(int) - 1
                    parts.append(
                        [np.full(len(rows), position), boxes, rows[:, 4].astype(float), labels]
                    )
    return Results(*map(np.concatenate, zip(*parts, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", type=json.loads, help="our config keys and values, as JSON")
    parser.add_argument("output", type=Path, help="a file for the figures")
    parser.add_argument("--device", default="cpu")
    args, config = parser.parse_args(), efficientdet(0)
    for key, value in args.settings.items():
        assign(config, key, value)
    config = validated(config)
    train, evaluation, _ = partition(Catalog.of(config.data), config.data)
    derive_schedule(config, len(train))
    keep_memory()
    torch.manual_seed(config.seed)
    model = _model(config, len(train.classes)).to(args.device)
    _train(model, train, config, args.device)
    report = scores(_detect(model, evaluation, config, args.device), evaluation, config.eval)
    args.output.write_text(json.dumps(report | {"split": evaluation.name}))


if __name__ == "__main__":
    main()
