"""What the comparisons with the peers share."""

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


def assert_same_losses(case, their_names, record_property):
    """And gradients, where the peer saved some. Those are relative to the whole gradient."""

    def total(params, variables):
        variables, keys = {**variables, "params": params}, {"dropout": jax.random.key(0)}
        losses = case.detector.apply(variables, case.batch, method="loss", rngs=keys)
        return sum(losses.values()), losses

    arguments, file = (
        (case.variables["params"], case.variables),
        case.folder / "gradients.safetensors",
    )
    if file.exists():
        gradients, losses = jax.jit(jax.grad(total, has_aux=True))(*arguments)
        both = gradients, convert_torchvision(load_file(file), case.variables)["params"]
        error = relative_error(
            *(np.concatenate([*map(np.ravel, jax.tree.leaves(x))]) for x in both)
        )
        record_property("gradient_error", float(error))
        # A ReLU whose input rounds to the other side of 0 changes its whole gradient.
        assert error < 0.01
    else:
        losses = jax.jit(total)(*arguments)[1]
    errors = {
        k: relative_error(x, case.theirs[f"loss_{their_names[k]}"]) for k, x in losses.items()
    }
    assert len(errors) == sum(key.startswith("loss_") for key in case.theirs)
    record_property("error", float(max(errors.values())))
    assert max(errors.values()) < TOLERANCE, errors


def matched(boxes, labels, scores, their_boxes, their_labels, their_scores):
    """The rows of the same detections on each side. Near ties may swap places, or drop out."""
    # torchvision also keeps boxes that clipping emptied.
    (theirs,) = np.nonzero((their_boxes[:, 2:] > their_boxes[:, :2]).all(1))
    theirs = theirs[:-2]
    assert len(theirs) > 25, len(theirs)
    distance = np.abs(their_boxes[theirs, None] - boxes).max(2)
    distance += np.abs(their_scores[theirs, None] - scores)
    distance[their_labels[theirs, None] != labels] = np.inf
    ours = distance.argmin(1)
    assert distance.min(1).max() < 0.05, np.sort(distance.min(1))[-9:]
    assert relative_error(boxes[ours], their_boxes[theirs]) < TOLERANCE
    np.testing.assert_allclose(scores[ours], their_scores[theirs], atol=TOLERANCE)
    return ours, theirs
