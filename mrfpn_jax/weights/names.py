"""Which backbone weights `model.pretrained` names."""

import re
from pathlib import Path

from ml_collections import ConfigDict

from mrfpn_jax.config.parts import BACKBONES


def weights_name(model: ConfigDict) -> str | bool:
    """`model.pretrained` as a full Hugging Face id, an absolute path or False."""
    given = model.pretrained
    if isinstance(given, bool):
        return given and f"timm/{BACKBONES[model.backbone]}"
    path = Path(given).expanduser()
    is_id = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", given)
    if path.exists() or not is_id or path.suffix in (".safetensors", ".pth", ".pt", ".bin"):
        return str(path.resolve())
    return given if "/" in given else f"timm/{given}"
