"""effdet's and torchvision's checkpoints, with their classes named."""

from pathlib import Path

import numpy as np

from mrfpn_jax.config.parts import TWO_STAGE_HEADS
from mrfpn_jax.data.coco_names import COCO_IDS, COCO_NAMES
from mrfpn_jax.errors import UserError
from mrfpn_jax.trained.class_layers import class_columns
from mrfpn_jax.trained.model import Trained
from mrfpn_jax.trained.safetensors_file import by_name, nested
from mrfpn_jax.weights.effdet import effdet_name, from_effdet
from mrfpn_jax.weights.state_dicts import read_state_dict
from mrfpn_jax.weights.torchvision import from_torchvision


def import_checkpoint(file: Path) -> Trained:
    state = read_state_dict(file)
    if name := effdet_name(state, file):
        config, variables = from_effdet(state, name)
    elif any(name.startswith("backbone.fpn.") for name in state):
        config, variables = from_torchvision(state, file)
    else:
        raise UserError(
            f"{file} is not an export of ours, nor a detector of effdet's or torchvision's. "
            "A backbone's weights go in model.pretrained."
        )
    # torchvision's one-stage detectors keep a slot for the background, which they never use.
    head, count = config.model.head.name, config.model.num_classes
    first_id = int(head == "efficientdet" or head in TWO_STAGE_HEADS)
    if count + first_id != COCO_IDS[-1] + 1:
        return Trained(config, tuple(f"class {n + first_id}" for n in range(count)), variables)
    arrays, slots = by_name(variables), np.array(COCO_IDS) - first_id
    for name, array in arrays.items():
        if layer := class_columns(name, array.shape, count, head):
            arrays[name] = array.take(layer.of(slots), layer.axis)
    config.model.num_classes = len(COCO_NAMES)
    return Trained(config, COCO_NAMES, nested(arrays))
