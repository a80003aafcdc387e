"""Saves what torchvision's RoIAlign and NMS make of the given arrays."""

import sys
from pathlib import Path

import numpy as np
import torch
from torchvision import ops
from torchvision.ops.poolers import LevelMapper


def pooled(given, aligned):
    maps = {n: given[f"level{n}"].permute(0, 3, 1, 2).requires_grad_() for n in range(2, 6)}
    boxes = list(given["boxes"])
    levels = (LevelMapper(2, 5)(boxes) + 2).reshape(-1, 1, 1, 1)
    y = sum((levels == n) * ops.roi_align(x, boxes, 7, 2**-n, 2, aligned) for n, x in maps.items())
    y = y.permute(0, 2, 3, 1).reshape(given["cotangent"].shape)
    gradients = torch.autograd.grad(y, list(maps.values()), given["cotangent"])
    crops = ops.roi_align(given["masks"][:, None], list(given["crops"][:, None]), 6, 1, -1, aligned)
    return {
        f"pooled_{aligned}": y.detach(),
        f"crops_{aligned}": crops[:, 0],
        **{f"level{n}_{aligned}": g.permute(0, 2, 3, 1) for n, g in enumerate(gradients, 2)},
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    given = {key: torch.from_numpy(value) for key, value in np.load(folder / "in.npz").items()}
    crowds = zip(given["crowd"], given["scores"], given["labels"], strict=True)
    kept = {f"kept{n}": ops.batched_nms(*crowd, 0.5) for n, crowd in enumerate(crowds)}
    np.savez(folder / "out.npz", **pooled(given, True), **pooled(given, False), **kept)
