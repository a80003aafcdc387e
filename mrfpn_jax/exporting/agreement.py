"""Whether an export finds what the model finds."""

from typing import Any

import numpy as np

from mrfpn_jax.structures import Detections

BOX_PIXELS, SCORE = 0.5, 1e-3
# Rounding can swap two candidates that nearly tie, and NMS then keeps the other.
_LEAST_SHARE = 0.95
_TIE = 1e-6


class MismatchError(RuntimeError):
    pass


def compare(model: Detections, export: Detections) -> dict[str, Any]:
    """The largest differences over a batch. Raises if too many detections have no counterpart."""
    box_errors, score_errors = [], []
    for ours, theirs in ((model, export), (export, model)):
        for n in range(len(ours.boxes)):
            scores = ours.scores[n]
            is_tied = (abs(scores[:, None] - scores) <= _TIE * scores).sum(1) > 1
            # The last one kept competes with all that were not.
            rows = ours.valid[n] & ~is_tied & (scores > scores[-1] * (1 + 10 * _TIE))
            distance = abs(ours.boxes[n, rows, None] - theirs.boxes[n]).max(2)
            distance[(ours.labels[n, rows, None] != theirs.labels[n]) | ~theirs.valid[n]] = np.inf
            # Soft NMS can keep one box twice, with two scores.
            nearest = (distance + abs(scores[rows, None] - theirs.scores[n])).argmin(1)
            error = abs(scores[rows] - theirs.scores[n, nearest])
            if ours.masks is not None:
                apart = abs(ours.masks[n, rows] - theirs.masks[n, nearest]).mean((1, 2))
                error = np.maximum(error, apart)
            box_errors.append(distance[np.arange(len(nearest)), nearest])
            score_errors.append(error)
    boxes, scores = np.concatenate(box_errors), np.concatenate(score_errors)
    agree = (boxes <= BOX_PIXELS) & (scores <= SCORE)
    best_agree = np.allclose(model.scores[:, 0], export.scores[:, 0], rtol=0, atol=SCORE)
    if agree.sum() < _LEAST_SHARE * len(agree) or not best_agree:
        raise MismatchError(f"{(~agree).sum()} of {len(agree)} detections differ from the model's")
    return {
        "compared": len(agree) // 2,
        "unmatched": int(-(-(~agree).sum() // 2)),
        "box_error": float(boxes[agree].max(initial=0)),
        "score_error": float(scores[agree].max(initial=0)),
    }
