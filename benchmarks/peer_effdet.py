"""effdet's side of a benchmark: channels-last, with the same update as ours."""

import torch
from effdet import DetBenchPredict, DetBenchTrain, EfficientDet, get_efficientdet_config
from safetensors.torch import save_file
from timm.utils import ModelEmaV3

from benchmarks.torch_parts import fit_statistics
from benchmarks.worker import inputs, read_arguments, serve


def main() -> None:
    job, weights, _ = read_arguments()
    torch.manual_seed(0)
    # Not the tf_ models, whose padding costs effdet an extra copy.
    config = get_efficientdet_config(f"efficientdet_{job.model}")
    config.image_size, config.num_classes = (job.height, job.width), job.classes
    config.backbone_args = {"drop_path_rate": 0.2}
    model = EfficientDet(config, pretrained_backbone=False)

    pixels, boxes, labels = map(torch.from_numpy, inputs(job))
    images = (pixels.permute(0, 3, 1, 2) - 115.0) / 58  # a channels-last view
    fit_statistics(model, images)
    save_file(model.state_dict(), weights)
    model.to(memory_format=torch.channels_last)

    if job.task == "train":
        bench, average = DetBenchTrain(model).train(), ModelEmaV3(model, 0.9998, foreach=True)
        optimizer = torch.optim.SGD(model.parameters(), 1e-5, 0.9, weight_decay=4e-5, fused=True)
        targets = {"bbox": boxes[..., [1, 0, 3, 2]], "cls": labels + 1.0}

        def run() -> None:
            optimizer.zero_grad()
            bench(images, targets)["loss"].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0, foreach=True)
            optimizer.step()
            average.update(model)
    else:
        bench = DetBenchPredict(model).eval()

        def run() -> None:
            with torch.inference_mode():
                bench(images)

    serve(run)


if __name__ == "__main__":
    main()
