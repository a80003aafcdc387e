"""Run folders that releases wrote. They must keep opening, so they are never written again.

For a new format version: `python -m tests.test_stored_runs` adds that version's.
"""

import shutil
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import mrfpn_jax
from mrfpn_jax.config.keys import override
from mrfpn_jax.runs import FORMAT_VERSION, Workdir
from mrfpn_jax.trained.opening import open_trained
from mrfpn_jax.training import trainer
from tests.datasets import write_coco
from tests.helpers import read_json, read_metrics

pytestmark = pytest.mark.usefixtures("quick_compiles")

ARCHIVES = Path(__file__).parent / "stored_runs"
SETTINGS = {
    "model.backbone": "resnet18",
    "model.frozen_stages": 5,
    "model.freeze_bn": True,
    "model.neck.width": 8,
    "model.neck.cells": 1,
    "model.head.depth": 1,
    "train.batch_size": 2,
    "train.steps": 4,
    "train.ema_decay": 0.5,
    "train.log_every": 1,
    "train.checkpoint_every": 2,
    "train.precision": "float32",
    "eval.max_detections": 10,
}


def test_this_version_has_one():
    assert (ARCHIVES / f"format{FORMAT_VERSION}.tar.xz").exists()


@pytest.mark.parametrize("archive", sorted(ARCHIVES.glob("*.tar.xz")), ids=lambda path: path.name)
def test_a_stored_run_is_scored_and_resumed(archive, tmp_path, capsys):
    shutil.unpack_archive(archive, tmp_path, filter="data")
    run, tolerance = tmp_path / "run", 1e-4 if jax.default_backend() == "cpu" else 1e-2
    found, metrics = read_json(run / "detections.json"), read_metrics(run)
    config = Workdir(run).read().requested_config()
    config.data.source = tmp_path / "data"
    assert mrfpn_jax.train(config, run) == read_json(run / "eval.json")
    assert "finished" in capsys.readouterr().err

    mrfpn_jax.evaluate(run, {"data.source": config.data.source}, "best", tmp_path / "best")
    assert len(read_json(tmp_path / "best/detections.json")) == len(found) > 0

    exported, saved = (open_trained(x) for x in (tmp_path / "model.safetensors", run))
    assert (exported.classes, exported.threshold) == (saved.classes, saved.threshold)
    np.testing.assert_equal(exported.variables, saved.variables)
    assert mrfpn_jax.load(tmp_path / "model.safetensors").classes == ("cat", "dog")

    shutil.rmtree(run / "checkpoints/4")
    mrfpn_jax.train(config, run)
    assert "Resuming from step 2" in capsys.readouterr().err
    for old, new in zip(metrics, read_metrics(run), strict=True):
        assert new["loss"] == pytest.approx(old["loss"], rel=tolerance)
    scores = [x["score"] for x in read_json(run / "detections.json")]
    assert scores == pytest.approx([x["score"] for x in found], rel=tolerance)


def store():
    def compressible(*arguments, draw=trainer.initial_variables):
        """The backbone is frozen, and a short pattern repeats in its kernels."""
        variables = draw(*arguments)
        kernels = variables["params"]["backbone"]
        patterned = jax.tree.map(lambda x: np.resize(x.ravel()[:61], x.shape), kernels)
        variables["params"]["backbone"] = patterned
        return variables

    with tempfile.TemporaryDirectory() as name:
        folder, config = Path(name), mrfpn_jax.get_config("quickstart")
        for split, count in (("train", 4), ("valid", 2)):
            write_coco(folder / "data" / split, {f"{n}.png": [{}] for n in range(count)})
        override(config, SETTINGS | {"data.source": str(folder / "data")})
        with mock.patch.object(trainer, "initial_variables", compressible):
            mrfpn_jax.train(config, folder / "run")
        mrfpn_jax.export(folder / "run", folder / "model.safetensors")
        assert not (ARCHIVES / f"format{FORMAT_VERSION}.tar.xz").exists()
        shutil.make_archive(str(ARCHIVES / f"format{FORMAT_VERSION}"), "xztar", folder)


if __name__ == "__main__":
    store()
