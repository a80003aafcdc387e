"""timm's ImageNet weights, from Hugging Face or a local file."""

import json
import re
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mrfpn_jax.errors import UserError
from mrfpn_jax.structures import Tree
from mrfpn_jax.weights.state_dicts import LEAF_NAMES, Rules, convert, read_state_dict, renamed

CONVENTIONS = {
    "model.padding": "same",
    "model.pixel_mean": (0.485, 0.456, 0.406),
    "model.pixel_std": (0.229, 0.224, 0.225),
}
_WEIGHTS_FILE = "model.safetensors"
_BLOCK = r"stage(\d)_block(\d+)/"
_RULES: Rules = (
    ("stem", "conv_stem"),
    ("stem_norm", "bn1"),
    # The first stage does not expand, which shifts its names.
    (r"stage0_block(\d+)/depthwise_norm", r"blocks.0.\1.bn1"),
    (r"stage0_block(\d+)/project", r"blocks.0.\1.conv_pw"),
    (r"stage0_block(\d+)/project_norm", r"blocks.0.\1.bn2"),
    (_BLOCK + "expand", r"blocks.\1.\2.conv_pw"),
    (_BLOCK + "expand_norm", r"blocks.\1.\2.bn1"),
    (_BLOCK + "depthwise", r"blocks.\1.\2.conv_dw"),
    (_BLOCK + "depthwise_norm", r"blocks.\1.\2.bn2"),
    (_BLOCK + "squeeze", r"blocks.\1.\2.se.conv_reduce"),
    (_BLOCK + "excite", r"blocks.\1.\2.se.conv_expand"),
    (_BLOCK + "project", r"blocks.\1.\2.conv_pwl"),
    (_BLOCK + "project_norm", r"blocks.\1.\2.bn3"),
)


def timm_name(path: tuple[str, ...]) -> str:
    """timm's name for a path in our EfficientNet."""
    return f"{renamed('/'.join(path[:-1]), _RULES)}.{LEAF_NAMES[path[-1]]}"


def conventions(model: ConfigDict) -> dict[str, Any]:
    """The padding and pixel statistics that `model.pretrained` was trained with."""
    if not model.pretrained:
        return CONVENTIONS
    if Path(model.pretrained).is_absolute():
        file = _weights_file(model.pretrained)
        card_file, name = file.with_name("config.json"), f"{file.parent.name}/{file.name}"
    else:
        card_file, name = _download(model.pretrained, "config.json"), model.pretrained
    card = json.loads(card_file.read_bytes()) if card_file.is_file() else {}
    found = re.findall(r"(tf_)?(efficientnet_b\d)", card.get("architecture", name))
    if not found and model.padding is None:
        raise UserError(
            f"Nothing says how {model.pretrained} was trained. Set model.padding: same for "
            "timm's tf_efficientnet weights, symmetric for its efficientnet weights."
        )
    from_tensorflow, architecture = found[-1] if found else ("", model.backbone)
    if architecture != model.backbone:
        raise UserError(
            f"model.pretrained={model.pretrained} is for {architecture}, but model.backbone is "
            f"{model.backbone}. Change one of them."
        )
    pixels = card.get("pretrained_cfg", {})
    return {
        "model.padding": "same" if from_tensorflow else "symmetric",
        "model.pixel_mean": tuple(pixels.get("mean", CONVENTIONS["model.pixel_mean"])),
        "model.pixel_std": tuple(pixels.get("std", CONVENTIONS["model.pixel_std"])),
    }


def load_backbone(name: str, like: Tree) -> Tree:
    """The weights of `name`, in the collections and shapes of `like`."""
    return convert(read_state_dict(_weights_file(name)), like, timm_name)


def _weights_file(name: str) -> Path:
    path = Path(name)
    if not path.is_absolute():
        return _download(name, _WEIGHTS_FILE)
    file = path / _WEIGHTS_FILE if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"model.pretrained: {file} does not exist.")
    return file


def _download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download  # slow to import

    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # the client raises its HTTP library's errors too
        raise UserError(
            f"Could not get {repository} from Hugging Face ({type(error).__name__}). Check the id, "
            f"or put {_WEIGHTS_FILE} and config.json from https://huggingface.co/{repository} in a "
            "folder and set model.pretrained to that folder. model.pretrained=False needs neither."
        ) from error
