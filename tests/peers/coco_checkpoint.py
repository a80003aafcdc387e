"""Saves a peer's COCO model with random weights, and its last class's bias."""

import sys
from pathlib import Path

import effdet
import numpy as np
import torch
from torchvision.models.detection import maskrcnn_resnet50_fpn

if __name__ == "__main__":
    torch.manual_seed(0)
    if sys.argv[1] == "effdet":
        model = effdet.create_model("tf_efficientdet_d0", pretrained_backbone=False)
        bias = model.class_net.predict.conv_pw.bias
    else:
        model = maskrcnn_resnet50_fpn(weights_backbone=None)
        bias = model.roi_heads.box_predictor.cls_score.bias
        for name, weight in model.named_parameters():
            if name.endswith("bn3.weight"):  # with unit statistics, the sums would overflow
                weight.data *= 0.1
    bias.data += torch.rand_like(bias)
    torch.save(model.state_dict(), file := Path(sys.argv[2]))
    np.save(file.with_name("toothbrush.npy"), bias[-1].item())
