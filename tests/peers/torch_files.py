"""Saves tensors in the ways that PyTorch's users do, and one file that holds code."""

import argparse
import os
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


if __name__ == "__main__":
    folder, shared = Path(sys.argv[1]), torch.randn(4, 6)
    state = {
        "turned": shared.T,
        "part": shared[1:3, ::2],
        "half": torch.randn(3).half(),
        "brain": torch.randn(3).bfloat16(),
        "count": torch.tensor(7),
        "parameter": torch.nn.Parameter(
            torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
        ),
    }
    plain = {name: x.detach().float().contiguous().clone() for name, x in state.items()}
    save_file(plain, folder / "state.safetensors")
    torch.save(state, folder / "zip.pth")
    torch.save(state, folder / "legacy.pth", _use_new_zipfile_serialization=False)
    averaged = {f"module.{name}": x for name, x in state.items()}
    extras = {"args": argparse.Namespace(lr=1), "code": MakesFolder(str(folder / "made"))}
    torch.save({"state_dict": {}, "state_dict_ema": averaged, **extras}, folder / "training.pth")
    torch.save(torch.nn.Linear(2, 2), folder / "module.pt")
