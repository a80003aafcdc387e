"""What holds for every detector: frozen layers, accumulation, empty images, other devices."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from mrfpn_jax.models.build import build_detector
from mrfpn_jax.models.variables import variable_shapes
from tests.helpers import relative_error
from tests.tiny import (
    blank_batch,
    combined,
    exported_step,
    one_step,
    random_variables,
    sample_in_a_fixed_order,
    shapes_batch,
)

pytestmark = pytest.mark.usefixtures("quick_compiles", "small_backbones")

HEADS = ["efficientdet", "retinanet", "fcos", "fcos_improved", "atss", "soft_label"]


def frozen(head, **more):
    """No layer mixes the images of a batch."""
    return combined("resnet18", "fpn", head, model__freeze_bn=True, **more)


def flat(variables):
    return np.concatenate([x.ravel() for x in jax.tree.leaves(variables)])


def test_frozen_layers_stay_as_they_are():
    config = frozen("fcos", model__frozen_stages=2, train__weight_decay=0.1)
    before, after = map(flatten_dict, one_step(config, shapes_batch(2 * jax.device_count()))[:2])
    moved = {path[2:] for path in before if (before[path] != after[path]).any()}
    assert {path for path in moved if path[0].startswith(("stem", "stage"))} == {
        (f"stage{stage}_block0", layer, "kernel")
        for stage in (1, 2, 3)
        for layer in ("conv1", "conv2", "shortcut")
    }


def convolutions(exported):
    return [x for x in exported.mlir_module().splitlines() if "stablehlo.convolution" in x]


def test_frozen_stages_cost_no_backward_pass():
    def kernel_gradients(stages):
        lines = convolutions(
            exported_step(frozen("fcos", model__frozen_stages=stages), ["tpu"], "f")
        )
        return {line.rpartition("-> tensor<")[2].partition("xf32")[0] for line in lines}

    stem_and_first_stage = {"7x7x3x8", "3x3x8x8"}
    assert stem_and_first_stage <= kernel_gradients(0)
    assert not stem_and_first_stage & kernel_gradients(2)


@pytest.mark.parametrize("head", ["soft_label", pytest.param("mask_rcnn", marks=pytest.mark.long)])
def test_accumulating_gives_the_whole_batchs_step(head, monkeypatch):
    sample_in_a_fixed_order(monkeypatch)
    batch = shapes_batch(6 * jax.device_count())
    batch.valid[::3] = False  # one part has no objects
    settings = {"train__optimizer": "sgd", "train__learning_rate": 1, "train__weight_decay": 0}
    settings |= {"model__head__roi_samples": 16, "model__head__train_proposals": 32}
    if head == "soft_label":
        settings["model__head__depth"] = 0  # its towers have BN, which is never frozen
    (before, whole, expected), (_, parts, metrics) = (
        one_step(frozen(head, train__accumulate=count, **settings), batch) for count in (1, 3)
    )
    assert metrics.losses == pytest.approx(jax.tree.map(float, expected.losses), rel=1e-5)
    start, *ends = map(flat, (before, parts, whole))
    assert relative_error(ends[0] - start, ends[1] - start) < 1e-3


@pytest.mark.parametrize(
    "backbone", ["efficientnet_b0", pytest.param("resnet18", marks=pytest.mark.long)]
)
def test_recomputing_gives_the_same_step(backbone):
    settings = {
        "train__optimizer": "sgd",
        "train__learning_rate": 1,
        "model__stochastic_depth": 0.5 * (backbone != "resnet18"),
    }
    configs = [
        combined(backbone, "fpn", "retinanet", model__head__depth=0, train__remat=remat, **settings)
        for remat in (False, True)
    ]
    (before, kept, _), (_, recomputed, _) = (one_step(x, shapes_batch(4)) for x in configs)
    for kind in ("params", "batch_stats"):
        start, *ends = (flat(variables[kind]) for variables in (before, recomputed, kept))
        assert relative_error(ends[0] - start, ends[1] - start) < 1e-3
    fewer, more = (len(convolutions(exported_step(x, ["tpu"], "f"))) for x in configs)
    assert fewer < more


@pytest.mark.parametrize("nms", ["hard", "soft"])
@pytest.mark.parametrize("head", ["efficientdet", "fcos"])
def test_ranking_few_candidates_first_changes_no_detection(head, nms, monkeypatch):
    config = frozen(head, eval__max_detections=3, eval__nms=nms)
    detector, random = build_detector(config), np.random.default_rng(0)
    images, sizes = blank_batch(2)[:2]
    shapes, _ = jax.eval_shape(detector.init_with_output, jax.random.key(0), images.astype("f"))
    scattered = jax.tree.map(lambda x: random.normal(size=x.shape).astype("f"), shapes)
    # Huge boxes of one class are all the same once clipped, so the best few give one detection.
    crowded = jax.tree.map(np.copy, scattered)
    for logits, boxes in zip(crowded[0].values(), crowded[1].values(), strict=True):
        logits[1, ..., ::3] += 5
        boxes[1] = np.resize([0, 0, 9, 9] if head == "efficientdet" else 9, boxes.shape[-1])

    def detections():
        @partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
        def detect(maps):
            with nn.intercept_methods(
                lambda method, args, kwargs, context: (
                    maps if context.method_name == "__call__" else method(*args, **kwargs)
                )
            ):
                return detector.apply({}, images, sizes, method="detect")

        return jax.device_get([detect(scattered), detect(crowded)])

    found = detections()
    monkeypatch.setattr(type(detector), "usual_candidates", detector.candidates)
    np.testing.assert_equal(found, detections())
    assert found[0].valid.all()


@pytest.mark.parametrize("head", HEADS)
def test_unreadable_and_empty_images(head):
    detector = build_detector(frozen(head, model__head__depth=0))
    variables = random_variables(variable_shapes(detector))

    @partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    def run(batch):
        def total(heads):
            params = variables["params"] | heads
            losses = detector.apply({**variables, "params": params}, batch, method="loss")
            return sum(losses.values()), losses

        heads = {name: part for name, part in variables["params"].items() if "head" in name}
        return jax.grad(total, has_aux=True)(heads)

    batch = shapes_batch(2)
    batch.valid[1] = False
    # Fetched at once: JAX may still be reading the batch when the next line changes it.
    with_background = jax.device_get(run(batch)[1])
    batch.sizes[1] = 0
    alone = jax.device_get(run(batch)[1])
    assert with_background["class_loss"] > alone["class_loss"]
    batch.sizes[0], batch.valid[0] = 0, False
    assert not any(map(np.any, jax.tree.leaves(run(batch)))), "unreadable images add nothing"
    gradients, losses = run(blank_batch(2))
    assert losses["box_loss"] == 0 < losses["class_loss"]
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))
