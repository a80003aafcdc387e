"""A whole run on pictures of two shapes, at several scales, with gradient accumulation."""

import shutil

import jax
import pytest

import mrfpn_jax
from mrfpn_jax.config.keys import override
from mrfpn_jax.training import trainer
from tests.datasets import write_files, write_picture
from tests.helpers import read_json, read_metrics
from tests.tiny import shrink_backbones

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_it_compiles_each_shape_at_the_start_and_resumes_exactly(tmp_path, monkeypatch, capsys):
    shrink_backbones(monkeypatch)
    count = 2 * jax.device_count()
    for split, images in (("train", 6 * count), ("val", 3)):
        for n in range(images):
            write_picture(
                tmp_path / f"data/images/{split}/{n}.jpg", (60, 90) if n % 3 else (80, 60)
            )
            write_files(tmp_path, {f"data/labels/{split}/{n}.txt": "0 .5 .5 .4 .4"})
    config = mrfpn_jax.get_config("fcos_r50_fpn")
    settings = {"source": tmp_path / "data", "image_size": "128/224", "scale_range": (0.8, 1)}
    config.data.update(settings)
    config.train.update(steps=9, batch_size=count, accumulate=2, log_every=1, checkpoint_every=4)
    override(config, {"model.pretrained": False, "model.neck.width": 16, "model.head.depth": 1})

    compiles, run_steps = [], trainer.run_steps

    def listen(event, *_, **__):
        compiles.extend([event] * event.endswith("backend_compile_duration"))

    def watched(*arguments):
        before = len(compiles)
        state = run_steps(*arguments)
        assert len(compiles) == before > 0
        return state

    monkeypatch.setattr(trainer, "run_steps", watched)
    jax.monitoring.register_event_duration_secs_listener(listen)
    report = mrfpn_jax.train(config, tmp_path / "run")
    assert "step for 128x192, 192x128..." in capsys.readouterr().err
    assert report["images"] == 3

    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    for step in (8, 9):
        shutil.rmtree(copy / f"checkpoints/{step}")
    mrfpn_jax.train(config, copy)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert "Resuming from step 4" in capsys.readouterr().err
    whole, resumed = ([x["loss"] for x in read_metrics(run)] for run in (tmp_path / "run", copy))
    assert resumed == pytest.approx(whole, rel=0 if jax.default_backend() == "cpu" else 1e-2)
    assert read_json(copy / "eval.json")["step"] == 9
