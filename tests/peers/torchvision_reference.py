"""Saves random torchvision detectors with their outputs, losses, gradients and detections.

Each folder in the given one is named for a model, and holds its input.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torchvision.models import detection

from benchmarks.torch_parts import freeze_norms, torchvision_detector
from tests.helpers import fixed_priorities
from tests.peers.effdet_reference import save

CLASSES = 5


def build(name):
    if name.endswith("resnet18"):
        return torchvision_detector(*name.rsplit("_", 1), CLASSES, (128, 128))
    return getattr(detection, name)(num_classes=CLASSES, weights_backbone=None)


@torch.no_grad()
def randomise(model, images):
    """Activations of about 1 throughout, and scores that are spread out."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            # Or FCOS's boxes would be empty, and its scores too low to keep.
            is_raised = "bbox_reg" in name or "cls_logits" in name
            parameter += 2 * (
                is_raised and isinstance(model, detection.FCOS)
            ) + 0.1 * torch.randn_like(parameter)
        elif not name.startswith("backbone"):
            gain = 0.3 if "bbox" in name else 1.3
            parameter.normal_(0, gain * parameter[0].numel() ** -0.5)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    model.backbone.train()(model.transform(images)[0].tensors)
    for norm in norms:
        norm.running_mean += 0.1 * norm.running_var.sqrt() * torch.randn_like(norm.running_mean)
        norm.running_var *= 1 + 0.5 * torch.rand_like(norm.running_var)


def prepared(name, folder):
    """The model, with its state saved; the images; and their targets."""
    torch.manual_seed(0)
    given = {key: torch.from_numpy(value) for key, value in np.load(folder / "in.npz").items()}
    images = [
        image[:height, :width].permute(2, 0, 1) / 255
        for image, (height, width) in zip(given["images"], given["sizes"], strict=True)
    ]
    targets = [
        {"boxes": given["boxes"][n][valid], "labels": given["labels"][n][valid].long()}
        for n, valid in enumerate(given["valid"])
    ]
    model = build(name)
    if hasattr(model, "rpn"):
        for target, masks, valid in zip(targets, given["masks"], given["valid"], strict=True):
            target |= {"labels": target["labels"] + 1, "masks": masks[valid]}
    model.transform.resize = lambda image, target: (image, target)
    randomise(model, images)
    save(model.state_dict(), folder / "state.safetensors")
    return model, images, targets


def losses_of(model, images, targets, folder, with_gradients):
    freeze_norms(model.train())
    with torch.set_grad_enabled(with_gradients):
        losses = model(images, targets)
    if with_gradients:
        sum(losses.values()).backward()
        gradients = {key: torch.zeros_like(value) for key, value in model.state_dict().items()}
        gradients |= {key: p.grad for key, p in model.named_parameters() if p.grad is not None}
        save(gradients, folder / "gradients.safetensors")
    return losses


def fixed_sample(size, most_positives, labels):
    """What its samplers return, but drawn by the priorities that the test gives us too."""

    def first(wanted, count):
        order = torch.from_numpy(np.argsort(-fixed_priorities(len(wanted))))
        return torch.zeros_like(wanted).index_fill(0, order[wanted[order]][:count], True)

    positives = [first(row >= 1, most_positives) for row in labels]
    pairs = zip(labels, positives, strict=True)
    return positives, [first(row == 0, size - int(drawn.sum())) for row, drawn in pairs]


def main(name, folder):
    model, images, targets = prepared(name, folder)
    out = {}
    if hasattr(model, "rpn"):
        model.rpn.fg_bg_sampler = partial(fixed_sample, 256, 128)
        model.roi_heads.fg_bg_sampler = partial(fixed_sample, 512, 128)
        # Its masks are compared before they are pasted, which it does in whole pixels.
        model.transform.postprocess = lambda found, *_: found
        hook = model.rpn.register_forward_hook(
            lambda _, __, found: out.update({f"proposals{n}": x for n, x in enumerate(found[0])})
        )
    else:
        hook = model.head.register_forward_hook(lambda _, __, outputs: out.update(outputs))
    with torch.no_grad():
        for n, found in enumerate(model.eval()(images)):
            out |= {f"{key}{n}": value for key, value in found.items()}
    hook.remove()
    losses = losses_of(model, images, targets, folder, name.endswith("resnet18"))
    save(out | {f"loss_{key}": loss for key, loss in losses.items()}, folder / "out.safetensors")


if __name__ == "__main__":
    for folder in Path(sys.argv[1]).iterdir():
        main(folder.name, folder)
