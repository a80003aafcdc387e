"""torchvision's, timm's or plain PyTorch's side of a benchmark, channels-last."""

import timm
import torch
from safetensors.torch import save_file

from benchmarks.jobs import inputs
from benchmarks.peer_worker import autocast, device_of, serve_peer
from benchmarks.torch_parts import (
    TWO_STAGE,
    MGConv,
    MGLateral,
    fit_statistics,
    freeze_norms,
    torchvision_detector,
)
from benchmarks.worker import Side


def _serve_detector(side: Side) -> None:
    job, device = side.job, device_of(side)
    head, neck = job.model.split("_r50_")
    size, background = (job.height, job.width), int(head in TWO_STAGE)
    model = torchvision_detector(head, "resnet50", job.classes + background, size).to(device)
    pixels, boxes, labels = (torch.from_numpy(x).to(device) for x in inputs(job))
    images = pixels.permute(0, 3, 1, 2) / 255
    fit_statistics(model.backbone, (images - 0.45) / 0.225)
    if head in TWO_STAGE and job.task == "predict":
        _spread_scores(model, images)
    save_file(model.state_dict(), side.weights)
    if neck == "mgfpn":
        fpn = model.backbone.fpn
        fpn.inner_blocks = torch.nn.ModuleList(
            MGLateral(x[0].in_channels) for x in fpn.inner_blocks
        )
    model.to(device, memory_format=torch.channels_last).train(job.task == "train")
    freeze_norms(model)
    model.detections_per_img = 100
    optimizer = torch.optim.SGD(model.parameters(), 1e-5, 0.9, weight_decay=1e-4, fused=True)
    targets = [
        {"boxes": b, "labels": n.long() + background} for b, n in zip(boxes, labels, strict=True)
    ]
    for target in targets if head == "mask_rcnn" and job.task == "train" else ():
        target["masks"] = torch.randint(2, (job.objects, *size), dtype=torch.uint8, device=device)

    def train() -> None:
        optimizer.zero_grad()
        with autocast(side):
            losses = model(list(images), targets)
        torch.stack(list(losses.values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 35.0, foreach=True)
        optimizer.step()

    def predict() -> None:
        with torch.inference_mode(), autocast(side):
            model(list(images))

    static = [model.backbone, model.rpn.head if head in TWO_STAGE else model.head]
    serve_peer(side, model, train if job.task == "train" else predict, static)


@torch.no_grad()
def _spread_scores(model: torch.nn.Module, images: torch.Tensor) -> None:
    """A new model's scores are all too low to keep, which would leave NMS and the masks no work."""
    layer, spreads = model.roi_heads.box_predictor.cls_score, []
    with layer.register_forward_hook(lambda _, __, logits: spreads.append(logits.std())):
        model.eval()(list(images))
    layer.weight *= 1.5 / spreads[0]


def _serve_part(side: Side) -> None:
    job, device = side.job, device_of(side)
    is_block = job.model == "mgconv"
    shape = (job.batch, job.height, job.width, job.classes if is_block else 3)
    x = torch.randn(shape, device=device).permute(0, 3, 1, 2)
    if is_block:
        model = MGConv(job.classes)
        x.requires_grad_()
    else:
        model = timm.create_model(job.model, features_only=True, out_indices=(2, 3, 4))
        for frozen in (model.conv1, model.layer1):
            frozen.requires_grad_(False)
        freeze_norms(model)
    model.to(device, memory_format=torch.channels_last)
    wanted = [tensor for tensor in (x, *model.parameters()) if tensor.requires_grad]
    with torch.no_grad(), autocast(side):
        cotangents = [torch.randn_like(y) for y in ([model(x)] if is_block else model(x))]

    def run() -> None:
        with torch.inference_mode(job.task == "predict"), autocast(side):
            outputs = model(x)
        if job.task == "train":
            torch.autograd.grad(outputs, wanted, cotangents)

    serve_peer(side, model, run, [model])


def main() -> None:
    side = Side.of_this_process()
    torch.manual_seed(0)
    (_serve_detector if side.job.peer == "torchvision" else _serve_part)(side)


if __name__ == "__main__":
    main()
