"""torchvision's Faster and Mask R-CNN, imported, give its numbers. All is float32."""

from functools import partial

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mrfpn_jax
from mrfpn_jax import mask_patches
from mrfpn_jax.weights.torchvision import import_torchvision
from tests.helpers import relative_error
from tests.parity import TOLERANCE, assert_same_losses, imported, matched, random_batch, write_input
from tests.tiny import sample_in_a_fixed_order

CASES = {
    "mask_rcnn_resnet18": [(160, 224), (150, 130)],
    "fasterrcnn_resnet50_fpn": [(480, 660)],
}
LOSSES = {
    "objectness_loss": "loss_objectness",
    "proposal_loss": "loss_rpn_box_reg",
    "class_loss": "loss_classifier",
    "box_loss": "loss_box_reg",
    "mask_loss": "loss_mask",
}


def with_masks(batch):
    """The batch with whole masks, and with patches. Each object is an ellipse that fits one."""
    start, end = batch.boxes[..., :2].clip(2), batch.boxes[..., 2:]
    if batch.sizes.max() < 300:
        end = np.minimum(end, start + mask_patches.SIDE - 4)
    batch = batch._replace(boxes=np.concatenate([start, end], 2))

    def ellipses(origin, height, width):
        points = np.stack(np.meshgrid(np.arange(width), np.arange(height)), 2) + 0.5
        centre, radii = (x[:, :, None, None] for x in ((start + end) / 2 - origin, end - start))
        return np.linalg.norm((points - centre) / (0.4 * radii), axis=4) < 1

    patches = ellipses(mask_patches.frames(batch.boxes)[0], *[mask_patches.SIDE] * 2)
    whole = ellipses(0, *batch.images.shape[1:3]).astype(np.uint8)
    return batch._replace(masks=whole), batch._replace(masks=np.packbits(patches, 3))


@pytest.fixture(scope="module")
def references(peer, tmp_path_factory):
    root = tmp_path_factory.mktemp("torchvision")
    for name, sizes in CASES.items():
        write_input(root / name, with_masks(random_batch(sizes))[0])
    peer("torchvision_reference", root)
    return root


@pytest.fixture(scope="module", params=CASES)
def case(request, references):
    return imported(references / request.param, with_masks(random_batch(CASES[request.param]))[1])


def test_proposals_detections_and_masks(case, record_property):
    def both(detector, images, sizes):
        pyramid = detector.features(detector.normalized(images, sizes), False)
        levels = detector.anchors_on(images, pyramid)
        return detector.propose(pyramid, levels, sizes, 1000, 1000), detector.detect(images, sizes)

    run = jax.jit(partial(case.detector.apply, method=both))
    proposals, found = jax.device_get(run(case.variables, case.batch.images, case.batch.sizes))
    for n, valid in enumerate(found.valid):
        ours, theirs = proposals.boxes[n][proposals.valid[n]], case.theirs[f"proposals{n}"]
        assert len(ours) == pytest.approx(len(theirs), abs=2)
        distances = np.abs(theirs[:, None] - ours).max(2).min(1)
        record_property("other_proposals", int((distances > 0.05).sum()))
        assert (distances > 0.05).sum() <= 2, "a near tie may go the other way"

        theirs = (case.theirs[f"{key}{n}"] for key in ("boxes", "labels", "scores"))
        rows = matched(
            found.boxes[n][valid], found.labels[n][valid] + 1, found.scores[n][valid], *theirs
        )
        assert (found.masks is not None) == (f"masks{n}" in case.theirs)
        if found.masks is not None:
            error = relative_error(found.masks[n, rows[0]], case.theirs[f"masks{n}"][rows[1], 0])
            record_property("mask_error", float(error))
            assert error < TOLERANCE


def test_losses_and_gradients_on_the_same_samples(case, monkeypatch, record_property):
    sample_in_a_fixed_order(monkeypatch)
    assert_same_losses(case, LOSSES, record_property)


@pytest.mark.parametrize("case", ["mask_rcnn_resnet18"], indirect=True)
def test_the_published_files_older_names(case, tmp_path):
    state = load_file(case.folder / "state.safetensors")
    renames = {f"mask_head.{n}.0.": f"mask_head.mask_fcn{n + 1}." for n in range(4)}
    for new, old in (renames | {"head.conv.0.0.": "head.conv."}).items():
        state = {name.replace(new, old): tensor for name, tensor in state.items()}
    assert {"rpn.head.conv.bias", "roi_heads.mask_head.mask_fcn4.bias"} < state.keys()
    save_file(state, tmp_path / "old.safetensors")
    np.testing.assert_equal(import_torchvision(tmp_path / "old.safetensors")[1], case.variables)

    del state["roi_heads.box_head.fc6.weight"]
    save_file(state, tmp_path / "v2.safetensors")
    with pytest.raises(mrfpn_jax.UserError, match="only the first versions"):
        import_torchvision(tmp_path / "v2.safetensors")
