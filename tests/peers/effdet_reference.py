"""Saves a random effdet model with its outputs, losses, gradients and detections."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import torch
from effdet import DetBenchPredict, DetBenchTrain, EfficientDet, get_efficientdet_config
from safetensors.torch import save_file


def build(name, size, classes=90, drop_path=0.0):
    config = get_efficientdet_config(name)
    config.image_size, config.num_classes = size, classes
    config.backbone_args = {"drop_path_rate": drop_path}
    return EfficientDet(config, pretrained_backbone=False)


@torch.no_grad()
def randomise(model, images):
    """Moves every vector off its initial value, and gives BN statistics near the images' own."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            # Wide enough to take some fusion weights below 0.
            spread = 0.6 if "edge_weights" in name else 0.1
            parameter += spread * torch.randn_like(parameter)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    model.train()(images)
    for norm in norms:
        norm.momentum = 0.01
        norm.running_mean += 0.1 * norm.running_var.sqrt() * torch.randn_like(norm.running_mean)
        norm.running_var *= 1 + 0.5 * torch.rand_like(norm.running_var)


def save(tensors, path):
    save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, path)


def reference(name, folder):
    torch.manual_seed(0)
    given = {key: torch.from_numpy(value) for key, value in np.load(folder / "in.npz").items()}
    images = given["images"].permute(0, 3, 1, 2)
    model = build(name, tuple(images.shape[2:]), classes=5)
    randomise(model, images.float())
    save(model.state_dict(), folder / "state.safetensors")
    # As effdet's training script saves it.
    wrapped = {f"model.{key}": value for key, value in model.state_dict().items()}
    torch.save({"state_dict": wrapped, "args": argparse.Namespace(lr=1)}, folder / "state.pth")

    out = {}
    model.double().eval()
    with torch.no_grad():
        for head, levels in zip(("logits", "offsets"), model(images), strict=True):
            out |= {f"{head}{n}": x.permute(0, 2, 3, 1) for n, x in enumerate(levels, 3)}
        size = torch.tensor([images.shape[:1:-1]] * len(images)).float()
        for method in ("hard", "soft"):
            bench = DetBenchPredict(model)
            bench.soft_nms = method == "soft"
            out[method] = bench(images, {"img_scale": torch.ones(len(images)), "img_size": size})

    classes = torch.where(given["valid"], given["labels"] + 1, -1).float()
    targets = {"bbox": given["boxes"][..., [1, 0, 3, 2]], "cls": classes}
    losses = DetBenchTrain(model).train()(images, targets)
    losses["loss"].backward()
    save(out | losses, folder / "out.safetensors")
    gradients = {key: parameter.grad for key, parameter in model.named_parameters()}
    save(gradients | dict(model.named_buffers()), folder / "after.safetensors")


def parameter_counts():
    with torch.device("meta"):
        models = [build(f"tf_efficientdet_d{n}", (512, 512)) for n in range(8)]
    return [sum(parameter.numel() for parameter in model.parameters()) for model in models]


if __name__ == "__main__":
    if sys.argv[1] == "counts":
        print(json.dumps(parameter_counts()))
    else:
        reference(sys.argv[1], Path(sys.argv[2]))
