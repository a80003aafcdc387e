"""A trained model, whatever it was read from."""

from dataclasses import dataclass, field
from typing import Any

from ml_collections import ConfigDict

from mrfpn_jax.structures import Tree

# For a model that no labelled evaluation has given a better one.
DEFAULT_THRESHOLD = 0.3


@dataclass(frozen=True)
class Trained:
    config: ConfigDict
    classes: tuple[str, ...]
    variables: Tree = field(repr=False)
    threshold: float = DEFAULT_THRESHOLD
    step: int | None = None
    weights: str = "imported"  # or "ema" or "model"
    neck_probe: tuple[float, ...] = ()

    def about(self) -> dict[str, Any]:
        """What a user of an export needs besides its tensors."""
        is_proposals = self.config.model.head.name == "rpn"
        return {
            "classes": ("object",) if is_proposals else self.classes,
            "threshold": self.threshold,
            "step": self.step,
            "weights": self.weights,
        }
