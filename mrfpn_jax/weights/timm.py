"""timm's ImageNet weights, from Hugging Face or a local file."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mrfpn_jax.config.parts import BACKBONES, is_resnet
from mrfpn_jax.errors import UserError
from mrfpn_jax.structures import Tree
from mrfpn_jax.weights.hub import download
from mrfpn_jax.weights.state_dicts import LEAF_NAMES, Rules, convert, read_state_dict, renamed

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_ARCHITECTURE = r"(?:tf_)?efficientnet_b\d|mobilenetv2_\d+|resne(?:t\d+|xt\d+_\d+x\d+d)"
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
_RESNET_RULES: Rules = (
    ("stem", "conv1"),
    ("stem_norm", "bn1"),
    (_BLOCK + r"conv(\d)", lambda m: f"{_resnet_block(m)}.conv{m[3]}"),
    (_BLOCK + r"conv(\d)_norm", lambda m: f"{_resnet_block(m)}.bn{m[3]}"),
    (_BLOCK + "shortcut(_norm)?", lambda m: f"{_resnet_block(m)}.downsample.{int(bool(m[3]))}"),
)


def _resnet_block(match: re.Match[str]) -> str:
    return f"layer{int(match[1]) + 1}.{match[2]}"


def _name(rules: Rules, path: tuple[str, ...]) -> str:
    return f"{renamed('/'.join(path[:-1]), rules)}.{LEAF_NAMES[path[-1]]}"


# timm's name for a path in our backbone. MobileNetV2's are EfficientNet's.
efficientnet_name, resnet_name = partial(_name, _RULES), partial(_name, _RESNET_RULES)


def default_conventions(backbone: str) -> dict[str, Any]:
    """The padding and pixel statistics of the backbone's default weights."""
    return {
        "model.padding": "same" if BACKBONES[backbone].startswith("tf_") else "symmetric",
        "model.pixel_mean": _IMAGENET_MEAN,
        "model.pixel_std": _IMAGENET_STD,
    }


def conventions(model: ConfigDict) -> dict[str, Any]:
    """The padding and pixel statistics that `model.pretrained` was trained with."""
    if not model.pretrained:
        return default_conventions(model.backbone)
    if Path(model.pretrained).is_absolute():
        file = _weights_file(model.pretrained)
        card_file, name = file.with_name("config.json"), f"{file.parent.name}/{file.name}"
    else:
        card_file, name = _download(model.pretrained, "config.json"), model.pretrained
    card = json.loads(card_file.read_bytes()) if card_file.is_file() else {}
    found = [card["architecture"]] if "architecture" in card else re.findall(_ARCHITECTURE, name)
    if not found and model.padding is None and model.backbone.startswith("efficientnet"):
        raise UserError(
            f"Nothing says how {model.pretrained} was trained. Set model.padding: same for "
            "timm's tf_efficientnet weights, symmetric for its efficientnet weights."
        )
    expected = BACKBONES[model.backbone].split(".")[0].removeprefix("tf_")
    from_tensorflow = bool(found) and found[-1].startswith("tf_")
    architecture = found[-1].removeprefix("tf_") if found else expected
    if architecture != expected:
        raise UserError(
            f"model.pretrained={model.pretrained} is for {architecture}, but model.backbone is "
            f"{model.backbone}. Change one of them."
        )
    pixels = card.get("pretrained_cfg", {})
    return {
        "model.padding": "same" if from_tensorflow else "symmetric",
        "model.pixel_mean": tuple(pixels.get("mean", _IMAGENET_MEAN)),
        "model.pixel_std": tuple(pixels.get("std", _IMAGENET_STD)),
    }


def load_backbone(model: ConfigDict, like: Tree) -> Tree:
    """The weights of `model.pretrained`, in the collections and shapes of `like`."""
    name_of = resnet_name if is_resnet(model.backbone) else efficientnet_name
    state = read_state_dict(_weights_file(model.pretrained))
    return convert(state, like, name_of, complete=r"(blocks|layer\d)\.")


def _weights_file(name: str) -> Path:
    path = Path(name)
    if not path.is_absolute():
        return _download(name, _WEIGHTS_FILE)
    file = path / _WEIGHTS_FILE if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"model.pretrained: {file} does not exist.")
    return file


def _download(repository: str, file: str) -> Path:
    advice = (
        f"Check the id, or put {_WEIGHTS_FILE} and config.json from "
        f"https://huggingface.co/{repository} in a folder and set model.pretrained to that folder. "
        "model.pretrained=False needs neither."
    )
    return download(repository, file, advice)
