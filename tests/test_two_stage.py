"""RPN, Faster and Mask R-CNN: extreme images, the pyramid's ablations, and whole runs."""

import contextlib
import io
import json
import shutil

import jax
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import mrfpn_jax
from mrfpn_jax.config.keys import override
from mrfpn_jax.data.sources import shapes
from mrfpn_jax.inspection.ground_truth import coco_text
from mrfpn_jax.main import main
from mrfpn_jax.models.build import build_detector
from mrfpn_jax.models.variables import variable_shapes
from tests.datasets import write_coco, write_voc
from tests.helpers import pycocotools_figures, random_boxes, read_json, read_metrics
from tests.tiny import blank_batch, combined, random_variables

pytestmark = pytest.mark.usefixtures("small_backbones")

FEW = {"model__head__roi_samples": 32, "model__head__train_proposals": 100}


def test_empty_crowded_and_unreadable_images():
    detector = build_detector(combined("resnet18", "fpn", "mask_rcnn", model__freeze_bn=True))
    variables = random_variables(variable_shapes(detector))

    @jax.jit
    def run(batch):
        def total(params):
            given, keys = {**variables, "params": params}, {"dropout": jax.random.key(0)}
            losses = detector.apply(given, batch, method="loss", rngs=keys)
            return sum(losses.values()), losses

        return jax.grad(total, has_aux=True)(variables["params"])

    def nonzero_losses():
        gradients, losses = run(batch)
        assert all(np.isfinite(x).all() for x in jax.tree.leaves((gradients, losses)))
        return {name.removesuffix("_loss") for name, loss in losses.items() if loss}

    batch = blank_batch(2, slots=304, with_masks=True)
    assert nonzero_losses() == {"objectness", "class"}
    batch.boxes[0, :300], batch.valid[0, :300] = random_boxes(np.random.default_rng(0), 300), True
    batch.boxes[0, 0] = (5, 5, 5.02, 90)
    assert nonzero_losses() == {"objectness", "class", "proposal", "box"}, "none has a mask"
    batch.masks[0, :, :9, :1] = 255
    assert len(nonzero_losses()) == 5
    batch.sizes[:], batch.valid[:] = 0, False
    assert not nonzero_losses()


@pytest.mark.parametrize(
    ("neck", "switches", "strides"),
    [
        ("fpn", {}, [4, 8, 16, 32, 64]),
        ("mrfpn", {}, [8, 16, 32, 64, 128]),
        ("fpn", {"model__neck__level": 2}, [4]),
        ("fpn", {"model__neck__level": 4, "model__neck__top_down": False}, [16]),
    ],
)
def test_anchors_run_from_32_to_512_pixels_on_any_pyramid(neck, switches, strides):
    detector, levels = build_detector(combined("resnet18", neck, "rpn", **switches)), {}

    def collect(detector, images):
        levels.update(detector.anchors_on(images, detector.features(images, False)))

    images = np.zeros((1, 128, 128, 3), np.float32)
    jax.eval_shape(lambda: detector.init(jax.random.key(0), images, method=collect))
    assert [2**level for level in levels] == strides
    sides = np.sqrt(np.diff(np.concatenate([*levels.values()]).reshape(-1, 2, 2), axis=1).prod(2))
    assert np.unique(sides.round()).tolist() == [32, 64, 128, 256, 512]


def request(name, **settings):
    config = mrfpn_jax.get_config(name)
    config.data.update(source="shapes", image_size=128)
    config.train.update(steps=120, batch_size=4, optimizer="adamw", learning_rate=3e-3)
    small = {"model.backbone": "resnet18", "model.pretrained": False, "model.neck.width": 24}
    small |= {"model.head.depth": 1, "train.log_every": 4, "train.checkpoint_every": 116}
    override(config, small | {key.replace("__", "."): x for key, x in (FEW | settings).items()})
    return config


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    file = tmp_path_factory.mktemp("truth") / "val.json"
    file.write_bytes(b"".join(coco_text(shapes.source().splits["val"]())))
    return file


def test_mask_rcnn_learns_resumes_and_writes_what_it_scored(tmp_path, truth):
    config = request("mask_rcnn_r50_fpn", eval__proposals=100, eval__max_detections=16)
    report = mrfpn_jax.train(config, tmp_path / "run")
    assert min(report["AP50"], report["mask_AP50"]) > 0.25
    found = tmp_path / "run/detections.json"
    assert pycocotools_figures(truth, found, "segm")[0] == pytest.approx(report["mask_AP"])
    assert mrfpn_jax.score("shapes", found)["mask_AP"] == pytest.approx(report["mask_AP"])

    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints/120")
    mrfpn_jax.train(config, copy)
    last = [read_metrics(run)[-1]["mask_loss"] for run in (copy, tmp_path / "run")]
    assert last[0] == pytest.approx(last[1], rel=0 if jax.default_backend() == "cpu" else 1e-2)


def test_an_rpn_is_scored_by_recall(tmp_path, truth, capsys):
    config = request("rpn_r50_fpn", train__steps=40, eval__proposals=150)
    report = mrfpn_jax.train(config, tmp_path)
    assert report["AP"] is None
    assert report["AR1000"] >= report["AR100"] > 0.35
    with contextlib.redirect_stdout(io.StringIO()):
        known = COCO(truth)
        evaluation = COCOeval(known, known.loadRes(str(tmp_path / "detections.json")), "bbox")
        evaluation.params.useCats, evaluation.params.maxDets = 0, [100, 1000]
        evaluation.evaluate()
        evaluation.accumulate()
    recall = evaluation.eval["recall"].mean((0, 1))  # by size, then cap
    expected = [*recall[0], recall[1, 1], recall[2, 1]]
    assert [report[key] for key in ("AR100", "AR1000", "ARs", "ARm")] == pytest.approx(expected)
    assert read_json(tmp_path / "eval.json") == report

    command = ["score", str(truth), f"{tmp_path}/detections.json", "--config.model.head.name=rpn"]
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["AR100"] == pytest.approx(report["AR100"])


def test_data_without_masks_is_refused_with_the_way_out(tmp_path):
    splits = {name: {f"{name}1": [("cat", 5, 5, 50, 50, 0)]} for name in ("train", "val")}
    config = request("mask_rcnn_r50_fpn", data__source=str(write_voc(tmp_path / "voc", splits)))
    with pytest.raises(mrfpn_jax.UserError, match=r"train has none.*head\.name=faster_rcnn"):
        mrfpn_jax.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_masks_of_another_size_than_their_images_are_refused(tmp_path):
    stale = {"segmentation": {"size": [600, 800], "counts": [5, 5]}, "area": 5}
    for name in ("train", "valid"):
        write_coco(tmp_path / "data" / name, {f"{name}{n}.jpg": [stale] for n in range(3)})
    config = request("mask_rcnn_r50_fpn", data__source=str(tmp_path / "data"))
    with pytest.raises(mrfpn_jax.UserError, match="its mask is 800x600, but the image is 80x60"):
        mrfpn_jax.train(config, tmp_path / "run")
