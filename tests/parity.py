"""What the comparisons with torchvision share."""

from types import SimpleNamespace

import jax
import numpy as np
from safetensors.numpy import load_file

from mrfpn_jax.models.build import build_detector
from mrfpn_jax.structures import Batch
from mrfpn_jax.weights.torchvision import convert_torchvision, import_torchvision
from tests.helpers import relative_error

TOLERANCE = 1e-4


def random_batch(sizes):
    """Pictures of `sizes` with 11, 0 and 3 objects, on the canvas that torchvision pads them to."""
    random, sizes = np.random.default_rng(0), np.array(sizes, np.int32)
    limits = sizes[:, None, ::-1]
    sides = np.exp(random.uniform(np.log(12), np.log(limits), (len(sizes), 12, 2)))
    corners = random.random(sides.shape) * (limits - sides)
    return Batch(
        images=random.integers(0, 256, (len(sizes), *-(-sizes.max(0) // 32) * 32, 3), np.uint8),
        sizes=sizes,
        boxes=np.concatenate([corners, corners + sides], 2).astype("f"),
        labels=random.integers(0, 4, (len(sizes), 12), np.int32),
        valid=np.arange(12) < np.array([[11], [0], [3]])[: len(sizes)],
    )


def write_input(folder, batch):
    folder.mkdir()
    np.savez(folder / "in.npz", **{k: v for k, v in batch._asdict().items() if v is not None})


def imported(folder, batch):
    config, variables = import_torchvision(folder / "state.safetensors")
    return SimpleNamespace(
        folder=folder,
        config=config,
        detector=build_detector(config),
        variables=variables,
        batch=batch,
        theirs=load_file(folder / "out.safetensors"),
    )


def gradient_error(case, gradients):
    """Relative to the whole gradient."""
    state = load_file(case.folder / "gradients.safetensors")
    theirs = convert_torchvision(state, case.variables)["params"]
    ours, theirs = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)]) for tree in (gradients, theirs)
    )
    return relative_error(ours, theirs)


def matched(boxes, labels, scores, their_boxes, their_labels, their_scores):
    """The rows of the same detections on each side. Near ties may swap places, or drop out."""
    # torchvision also keeps boxes that clipping emptied.
    (theirs,) = np.nonzero((their_boxes[:, 2:] > their_boxes[:, :2]).all(1))
    theirs = theirs[:-2]
    assert len(theirs) > 50
    distance = np.abs(their_boxes[theirs, None] - boxes).max(2)
    distance += np.abs(their_scores[theirs, None] - scores)
    distance[their_labels[theirs, None] != labels] = np.inf
    ours = distance.argmin(1)
    assert distance.min(1).max() < 0.05
    assert relative_error(boxes[ours], their_boxes[theirs]) < TOLERANCE
    np.testing.assert_allclose(scores[ours], their_scores[theirs], atol=TOLERANCE)
    return ours, theirs
