"""Reading PyTorch state dicts and laying their tensors out as ours."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import path_aware_map
from safetensors.numpy import load_file

from mrfpn_jax.errors import UserError, gist
from mrfpn_jax.structures import Tensor, Tree
from mrfpn_jax.weights.torch_files import read_torch_file

StateDict = Mapping[str, np.ndarray]
# Patterns for one of our paths, as in "neck/lateral6/conv", each with the name it has there.
Rules = tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...]
LEAF_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}


def read_state_dict(path: Path) -> StateDict:
    """Reads safetensors or a PyTorch file. Neither runs code in the file."""
    try:
        state = load_file(path) if path.suffix == ".safetensors" else read_torch_file(path)
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(
            f"{path} is damaged, or is not a state dict ({gist(error)}). Fetch it again. "
            "Of a model in PyTorch, save its state_dict()."
        ) from None
    # Training scripts wrap the model in these.
    return {re.sub(r"^(module\.)?(model\.)?", "", key): value for key, value in state.items()}


def renamed(path: str, rules: Rules) -> str:
    for pattern, name in rules:
        if match := re.fullmatch(pattern, path):
            return name(match) if callable(name) else match.expand(name)
    raise UserError(f"The checkpoint has nothing that corresponds to {path}.")


def convert(
    state: StateDict, like: Tree, name_of: Callable[[tuple[str, ...]], str], complete: str
) -> Tree:
    """Fills the collections in `like` from `state`. `name_of` gets each path below a collection.

    Every tensor whose name starts like the pattern `complete` must find a place: a deeper model's
    weights would otherwise load in silence.
    """
    unused = {name for name in state if re.match(complete, name) and not name.endswith("_tracked")}

    def fetch(path: tuple[Any, ...], wanted: Tensor) -> np.ndarray:
        name = name_of(path[1:])
        if name not in state:
            raise UserError(f"The weights lack {name}: they are for another model.")
        tensor = state[name]
        unused.discard(name)
        if tensor.ndim == 4:
            tensor = tensor.transpose(2, 3, 1, 0)  # OIHW to HWIO
        if tensor.squeeze().shape != tuple(size for size in wanted.shape if size != 1):
            raise UserError(
                f"{name} has shape {state[name].shape}: the weights are for another model."
            )
        return tensor.reshape(wanted.shape).astype(wanted.dtype)

    variables = path_aware_map(fetch, like)
    if unused:
        raise UserError(f"The weights have {min(unused)} too: they are for another model.")
    return variables
