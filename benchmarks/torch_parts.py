"""MGFPN in plain PyTorch, and torchvision's detectors as the benchmarks build them."""

import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS, FasterRCNN, MaskRCNN, RetinaNet
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

_WIDTH = 256
TWO_STAGE = {"faster_rcnn": FasterRCNN, "mask_rcnn": MaskRCNN}


class MGConv(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            nn.Conv2d(channels, _WIDTH // 4, size, padding=size // 2, groups=groups)
            for size, groups in ((3, 1), (5, 4), (7, 8), (9, 16))
        )
        self.gate = nn.Sequential(
            nn.Linear(_WIDTH, _WIDTH // 16),
            nn.ReLU(),
            nn.Linear(_WIDTH // 16, _WIDTH),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        y = torch.cat([convolution(x) for convolution in self.convolutions], 1)
        return y * self.gate(y.mean((2, 3)))[:, :, None, None]


class MGLateral(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mixed = MGConv(channels)
        self.attention = nn.Sequential(
            nn.Conv2d(channels, _WIDTH, 3, padding=1, groups=64, bias=False),
            nn.Conv2d(_WIDTH, _WIDTH, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.mixed(x) + self.attention(x)


def torchvision_detector(
    head: str, backbone: str, classes: int, size: tuple[int, ...], **settings: int
) -> nn.Module:
    """With the stem and the first stage frozen. Images of `size` pass through unresized."""
    one_stage = {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(_WIDTH, _WIDTH)}
    pyramid = resnet_fpn_backbone(
        backbone_name=backbone,
        weights=None,
        norm_layer=nn.BatchNorm2d,
        trainable_layers=3,
        **({} if head in TWO_STAGE else one_stage),
    )
    kind = (TWO_STAGE | {"fcos": FCOS, "retinanet": RetinaNet})[head]
    return kind(pyramid, classes, min_size=min(size), max_size=max(size), **settings)


def _norms(model: nn.Module) -> list[nn.BatchNorm2d]:
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]


def fit_statistics(model: nn.Module, images: Tensor) -> None:
    """Statistics that fit the input keep activations and scores as a trained model's are."""
    for norm in _norms(model):
        norm.momentum = None
    with torch.no_grad():
        model.train()(images)
    for norm in _norms(model):
        norm.momentum = 0.01


def freeze_norms(model: nn.Module) -> None:
    """Call it after `train()`. This is faster than torchvision's FrozenBatchNorm2d."""
    for norm in _norms(model):
        norm.eval().requires_grad_(False)
