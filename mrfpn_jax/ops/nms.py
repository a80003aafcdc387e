"""Choosing detections: exact top-k, and hard or soft non-maximum suppression, for one image."""

from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax

from mrfpn_jax.ops.boxes import iou

Suppression = Literal["hard", "soft"]
_SOFT_SIGMA = 0.5


def top_pairs(
    logits: Array, count: int, score: Callable[[Array, Any], Array] = lambda logits, _: logits
) -> tuple[Array, Array, Array]:
    """The `count` best entries of `logits` [A, K]: their scores, anchors and classes.

    `score` takes rows of logits and the index of those rows. It must not fall as a logit rises.
    """
    anchors, classes = logits.shape
    # The best pairs can only lie in the `count` anchors whose own best class is highest.
    best = score(logits.max(1, keepdims=True), slice(None))[:, 0]
    _, shortlist = lax.top_k(best, min(count, anchors))
    values, flat = lax.top_k(score(logits[shortlist], shortlist).ravel(), min(count, logits.size))
    return values, shortlist[flat // classes], flat % classes


def nms(
    boxes: Array,
    scores: Array,
    labels: Array,
    keep: int,
    method: Suppression = "hard",
    iou_threshold: float = 0.5,
) -> tuple[Array, Array]:
    """Per-class NMS: `keep` indices into `boxes` [N, 4] and their scores, best first.

    Each round takes the best box left and lowers the scores of its class: "hard" zeroes those
    over `iou_threshold`; "soft" (Bodla et al., 2017) scales all by exp(-IoU² / 0.5).
    A score of 0 marks padding, in the input and the output.
    """
    position = jnp.arange(len(scores))

    def take_best(remaining: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        best = remaining.argmax()
        overlap = jnp.where(labels == labels[best], iou(boxes, boxes[best]), 0)
        decay = (
            jnp.exp(-(overlap**2) / _SOFT_SIGMA) if method == "soft" else overlap <= iou_threshold
        )
        return jnp.where(position == best, 0, remaining * decay), (best, remaining[best])

    return lax.scan(take_best, scores, length=keep)[1]
