"""effdet's side of a benchmark: channels-last, with the same update as ours."""

import torch
from effdet import DetBenchPredict, DetBenchTrain, EfficientDet, get_efficientdet_config
from safetensors.torch import save_file
from timm.utils import ModelEmaV3

from benchmarks.jobs import inputs
from benchmarks.peer_worker import autocast, device_of, serve_peer
from benchmarks.torch_parts import fit_statistics
from benchmarks.worker import Side


def main() -> None:
    side = Side.of_this_process()
    job, device = side.job, device_of(side)
    torch.manual_seed(0)
    # Not the tf_ models, whose padding costs effdet an extra copy.
    config = get_efficientdet_config(f"efficientdet_{job.model}")
    config.image_size, config.num_classes = (job.height, job.width), job.classes
    config.backbone_args = {"drop_path_rate": 0.2}
    model = EfficientDet(config, pretrained_backbone=False).to(device)

    pixels, boxes, labels = (torch.from_numpy(x).to(device) for x in inputs(job))
    images = (pixels.permute(0, 3, 1, 2) - 115.0) / 58  # a channels-last view
    fit_statistics(model, images)
    save_file(model.state_dict(), side.weights)
    model.to(memory_format=torch.channels_last)

    if job.task == "train":
        bench, average = DetBenchTrain(model).to(device), ModelEmaV3(model, 0.9998, foreach=True)
        static = [model, bench.train().loss_fn]
        optimizer = torch.optim.SGD(model.parameters(), 1e-5, 0.9, weight_decay=4e-5, fused=True)
        targets = {"bbox": boxes[..., [1, 0, 3, 2]], "cls": labels + 1.0}

        def run() -> None:
            optimizer.zero_grad()
            with autocast(side):
                loss = bench(images, targets)["loss"]
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0, foreach=True)
            optimizer.step()
            average.update(model)
    else:
        bench, static = DetBenchPredict(model).to(device).eval(), [model]

        def run() -> None:
            with torch.inference_mode(), autocast(side):
                bench(images).cpu()

    serve_peer(side, model, run, static)


if __name__ == "__main__":
    main()
