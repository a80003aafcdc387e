"""Our own export: the arrays by name, with the config and the classes in the header."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from mrfpn_jax.config.keys import flatten
from mrfpn_jax.errors import UserError
from mrfpn_jax.runs import FORMAT_VERSION, config_from, require_known_format
from mrfpn_jax.structures import Tree
from mrfpn_jax.trained.model import Trained

_KEY = "mrfpn_jax"
# An export gets shared, so it keeps none of its maker's paths.
_PRIVATE = {
    "data.source": "shapes",
    "model.pretrained": False,
    "model.freeze": "none",
    **dict.fromkeys(("data.images", "data.tfds_dir", "data.train_split", "data.eval_split")),
    **dict.fromkeys(("model.init_from", "model.neck.module")),
}


def by_name(variables: Tree) -> dict[str, np.ndarray]:
    return {name: np.asarray(x) for name, x in flatten(variables, separator="/").items()}


def nested(arrays: dict[str, np.ndarray]) -> Tree:
    tree: Tree = {}
    for name, array in arrays.items():
        *path, leaf = name.split("/")
        node = tree
        for part in path:
            node = node.setdefault(part, {})
        node[leaf] = array
    return tree


def encoded(model: Trained) -> bytes:
    header = {
        "format_version": FORMAT_VERSION,
        **model.about(),
        "classes": model.classes,
        "neck_probe": model.neck_probe,
        "config": flatten(model.config) | _PRIVATE,
    }
    # safetensors writes an array's memory as it lies.
    arrays = {name: np.array(x, order="C") for name, x in by_name(model.variables).items()}
    return save(arrays, {_KEY: json.dumps(header)})


def read_export(path: Path) -> Trained | None:
    """None for another program's file."""
    try:
        with safe_open(path, "numpy") as file:
            if _KEY not in (metadata := file.metadata() or {}):
                return None
            header: dict[str, Any] = json.loads(metadata[_KEY])
            require_known_format(header["format_version"], path)
            return Trained(
                config=config_from(flatten(header["config"])),
                classes=tuple(header["classes"]),
                variables=nested({name: file.get_tensor(name) for name in file.keys()}),  # noqa: SIM118
                neck_probe=tuple(header["neck_probe"]),
                **{key: header[key] for key in ("threshold", "step", "weights")},
            )
    except UserError:
        raise
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Fetch it again.") from None
