"""Trains torchvision's detector as a finished run of ours was trained, and scores it.

The peer gets the same batches, backbone weights, frozen layers, optimizer, schedule and scorer.
Run it where the peers are installed.
"""

import argparse
import time
from typing import Any

import numpy as np
import timm
import torch
from torchvision.models.detection.roi_heads import paste_masks_in_image

from benchmarks.torch_parts import TWO_STAGE, freeze_norms, torchvision_detector
from mrfpn_jax.commands.resolve import load_data
from mrfpn_jax.data import masks
from mrfpn_jax.data.augment import Augmentation
from mrfpn_jax.data.loader import TrainingImages, evaluation_examples
from mrfpn_jax.data.plan import Plan
from mrfpn_jax.data.records import Split
from mrfpn_jax.evaluation.results import Results
from mrfpn_jax.evaluation.scores import scores
from mrfpn_jax.runs import Workdir
from mrfpn_jax.training.optimizer import learning_rate_schedule

_FIGURES = ("AP", "AP50", "mask_AP", "mask_AP50")


def _tensor(canvas: np.ndarray, size: np.ndarray, config: Any) -> torch.Tensor:
    """The padding gets the mean colour, which both sides normalise to 0."""
    image = np.empty(canvas.shape, np.float32)
    image[:] = config.model.pixel_mean
    image[: size[0], : size[1]] = canvas[: size[0], : size[1]] / 255
    return torch.from_numpy(image).permute(2, 0, 1)


def _train(model: torch.nn.Module, split: Split, config: Any) -> None:
    train, data, head = config.train, config.data, config.model.head.name
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [w for w in weights if (w.ndim > 1) == decayed], "weight_decay": decay}
        for decayed, decay in ((True, train.weight_decay), (False, 0))
    ]
    optimizer = (
        torch.optim.AdamW(groups, betas=(train.momentum, 0.999), fused=True)
        if train.optimizer == "adamw"
        else torch.optim.SGD(groups, momentum=train.momentum, fused=True)
    )
    images = TrainingImages(split, data.image_size, Augmentation(data.scale_range, data.flip))
    plan = Plan(split.upright_sizes, data.image_size, train.batch_size, config.seed, train.steps)
    draws, schedule = plan.draws(), learning_rate_schedule(train)
    for step in range(train.steps):
        pixels, targets = [], []
        for place in range(step * train.batch_size, (step + 1) * train.batch_size):
            image, size, objects, _ = augmented = images.augmented(draws[place])
            pixels.append(_tensor(image, size, config))
            boxes, labels = torch.tensor(objects.boxes).float(), torch.tensor(objects.labels).long()
            targets.append({"boxes": boxes, "labels": labels + (head in TWO_STAGE)})
            if head == "mask_rcnn":
                drawn = [images.mask(draws[place], augmented, n) for n in range(len(boxes))]
                targets[-1]["masks"] = torch.tensor(
                    np.reshape(drawn, (-1, *image.shape[:2]))
                ).byte()
        for group in optimizer.param_groups:
            group["lr"] = float(schedule(step))
        optimizer.zero_grad()
        torch.stack(list(model(pixels, targets).values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(weights, train.clip_norm or np.inf)
        optimizer.step()


@torch.inference_mode()
def _detect(model: torch.nn.Module, split: Split, config: Any) -> Results:
    parts = []
    model.transform.postprocess = lambda found, *_: found  # it knows the canvas, not the picture
    for canvas, size, position in evaluation_examples(split, config.data.image_size, 1):
        (found,) = model([_tensor(canvas, size, config)])
        limit, whole = np.tile(size[::-1], 2), np.tile(split.sizes[position][::-1], 2)
        boxes = np.minimum(found["boxes"].numpy(), limit) * whole / limit
        labels = found["labels"].numpy() - (config.model.head.name in TWO_STAGE)
        parts.append(
            [np.full(len(boxes), position), boxes, found["scores"].double().numpy(), labels]
        )
        if "masks" in found:
            shape = split.sizes[position].tolist()
            pixels = paste_masks_in_image(found["masks"], torch.tensor(boxes), shape)[:, 0] > 0.5
            parts[-1].append(np.array([masks.from_window(x, 0, 0, shape) for x in pixels.numpy()]))
    return Results(*map(np.concatenate, zip(*parts, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", help="a run on a ResNet, at one image size, without EMA")
    workdir = Workdir(parser.parse_args().workdir)
    run = workdir.read()
    config, data = run.config, load_data(run.config, workdir, run)
    torch.manual_seed(config.seed)
    ours, classes, settings = config.model.head, len(run.classes), {}
    head = ours.name if ours.name in ("retinanet", *TWO_STAGE) else "fcos"
    if head in TWO_STAGE:
        classes += 1
        settings = {
            "rpn_batch_size_per_image": ours.rpn_samples,
            "rpn_post_nms_top_n_train": ours.train_proposals,
            "box_batch_size_per_image": ours.roi_samples,
            "box_detections_per_img": config.eval.max_detections,
        }
    size = config.data.image_size
    model = torchvision_detector(head, config.model.backbone, classes, size, **settings)
    state = timm.create_model(f"hf-hub:{config.model.pretrained}", pretrained=True).state_dict()
    model.backbone.body.load_state_dict({k: v for k, v in state.items() if k[:3] != "fc."})
    model.score_thresh = config.eval.min_score
    freeze_norms(model.to(memory_format=torch.channels_last).train())
    started = time.perf_counter()
    _train(model, data.train, config)
    seconds = time.perf_counter() - started
    report = scores(_detect(model.eval(), data.eval, config), data.eval, config.eval)
    figures = ", ".join(f"{name} {report[name]:.3f}" for name in _FIGURES if name in report)
    print(f"torchvision's {head}: {figures}; trained in {seconds:.0f} s")


if __name__ == "__main__":
    main()
