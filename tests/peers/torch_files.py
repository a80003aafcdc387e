"""Prints what our reader makes of a PyTorch file: its tensors' sums, or its refusal."""

import json
import os
import sys
from pathlib import Path

import torch

from mrfpn_jax.errors import UserError
from mrfpn_jax.weights.state_dicts import read_state_dict


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


if __name__ == "__main__":
    file = Path(sys.argv[1])
    if len(sys.argv) > 2:
        torch.save({"state_dict": {}, "extra": MakesFolder(sys.argv[2])}, file)
    try:
        print(json.dumps({key: float(x.sum()) for key, x in read_state_dict(file).items()}))
    except UserError as error:
        print(json.dumps({"refused": str(error)}))
