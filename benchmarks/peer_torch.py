"""torchvision's, timm's or plain PyTorch's side of a benchmark, channels-last."""

from collections.abc import Callable

import timm
import torch
from safetensors.torch import save_file

from benchmarks.torch_parts import (
    TWO_STAGE,
    MGConv,
    MGLateral,
    fit_statistics,
    freeze_norms,
    torchvision_detector,
)
from benchmarks.worker import Job, inputs, read_arguments, serve


def _detector(job: Job, weights: str) -> Callable[[], object]:
    head, neck = job.model.split("_r50_")
    size, background = (job.height, job.width), int(head in TWO_STAGE)
    model = torchvision_detector(head, "resnet50", job.classes + background, size)
    pixels, boxes, labels = map(torch.from_numpy, inputs(job))
    images = pixels.permute(0, 3, 1, 2) / 255
    fit_statistics(model.backbone, (images - 0.45) / 0.225)
    if head in TWO_STAGE and job.task == "predict":
        _spread_scores(model, images)
    save_file(model.state_dict(), weights)
    if neck == "mgfpn":
        fpn = model.backbone.fpn
        fpn.inner_blocks = torch.nn.ModuleList(
            MGLateral(x[0].in_channels) for x in fpn.inner_blocks
        )
    model.to(memory_format=torch.channels_last).train(job.task == "train")
    freeze_norms(model)
    model.detections_per_img = 100
    optimizer = torch.optim.SGD(model.parameters(), 1e-5, 0.9, weight_decay=1e-4, fused=True)
    targets = [
        {"boxes": b, "labels": n.long() + background} for b, n in zip(boxes, labels, strict=True)
    ]
    for target in targets if head == "mask_rcnn" and job.task == "train" else ():
        target["masks"] = torch.randint(2, (job.objects, *size), dtype=torch.uint8)

    def train() -> None:
        optimizer.zero_grad()
        torch.stack(list(model(list(images), targets).values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 35.0, foreach=True)
        optimizer.step()

    return train if job.task == "train" else torch.inference_mode()(lambda: model(list(images)))


@torch.no_grad()
def _spread_scores(model: torch.nn.Module, images: torch.Tensor) -> None:
    """A new model's scores are all too low to keep, which would leave NMS and the masks no work."""
    layer, spreads = model.roi_heads.box_predictor.cls_score, []
    with layer.register_forward_hook(lambda _, __, logits: spreads.append(logits.std())):
        model.eval()(list(images))
    layer.weight *= 1.5 / spreads[0]


def _part(job: Job) -> Callable[[], object]:
    is_block = job.model == "mgconv"
    shape = (job.batch, job.height, job.width, job.classes if is_block else 3)
    x = torch.randn(shape).permute(0, 3, 1, 2)
    if is_block:
        model = MGConv(job.classes)
        x.requires_grad_()
    else:
        model = timm.create_model(job.model, features_only=True, out_indices=(2, 3, 4))
        for frozen in (model.conv1, model.layer1):
            frozen.requires_grad_(False)
        freeze_norms(model)
    model.to(memory_format=torch.channels_last)
    wanted = [tensor for tensor in (x, *model.parameters()) if tensor.requires_grad]
    with torch.no_grad():
        cotangents = [torch.randn_like(y) for y in ([model(x)] if is_block else model(x))]
    if job.task == "train":
        return lambda: torch.autograd.grad(model(x), wanted, cotangents)
    return torch.inference_mode()(lambda: model(x))


def main() -> None:
    job, weights, _ = read_arguments()
    torch.manual_seed(0)
    serve(_detector(job, weights) if job.peer == "torchvision" else _part(job))


if __name__ == "__main__":
    main()
