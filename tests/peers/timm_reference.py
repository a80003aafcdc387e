"""Saves timm's features of a photo. A name without a tag gets random weights, which are saved."""

import sys
from pathlib import Path

import numpy as np
import timm
import torch

from tests.peers.effdet_reference import randomise, save

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    photo = torch.from_numpy(np.load(folder / "photo.npy")).permute(0, 3, 1, 2) / 255
    torch.manual_seed(0)
    for name in sys.argv[2:]:
        model = timm.create_model(name, pretrained="." in name, features_only=True)
        mean, std = (torch.tensor(model.pretrained_cfg[k])[:, None, None] for k in ("mean", "std"))
        images = (photo - mean) / std
        if "." not in name:
            randomise(model, images)
            save(model.state_dict(), folder / f"{name}.safetensors")
        with torch.no_grad():
            levels = model.eval()(images)
        maps = {str(level): x.permute(0, 2, 3, 1) for level, x in enumerate(levels, 1)}
        np.savez(folder / f"{name}.npz", **maps)
