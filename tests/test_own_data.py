"""Whole runs on a folder of the user's own, whose files change under them."""

import re
import shutil

import numpy as np
import pytest

import mrfpn_jax
from mrfpn_jax import UserError
from mrfpn_jax.config.keys import override
from mrfpn_jax.training import trainer
from tests import tiny
from tests.datasets import write_files
from tests.helpers import read_json, read_metrics

pytestmark = pytest.mark.usefixtures("small_backbones")

STEPS = 40


def request(source):
    config = mrfpn_jax.get_config("quickstart")
    override(config, tiny.SETTINGS | {"train.steps": STEPS, "eval.every": 20, "data.threads": 1})
    config.data.source = source
    return config


def labelled(numbers):
    lines = {f"{n}.txt": f"{n % 2} .5 .5 .{3 + n % 5} .6" for n in numbers}
    return {f"{n}.jpg": None for n in numbers} | lines


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("own")
    crowded = "".join(f"0 {0.1 + n % 12 / 15} {0.1 + n // 12 / 15} .1 .1\n" for n in range(122))
    write_files(root / "data", labelled(range(60)) | {"0.txt": crowded, "classes.txt": "<b>\n=1+1"})
    mrfpn_jax.train(request(root / "data"), root / "run")
    return root


@pytest.fixture
def root(finished, tmp_path):
    """A copy, stopped halfway."""
    root = shutil.copytree(finished, tmp_path / "copy")
    shutil.rmtree(root / f"run/checkpoints/{STEPS}")
    (root / "run/eval.json").unlink()
    return root


def images_of(root, use):
    return read_json(root / "run/images.json")[use]["ids"]


def test_a_folder_without_splits(finished, capsys):
    run = finished / "run"
    report, config = read_json(run / "eval.json"), read_json(run / "config.json")["config"]
    assert (config["data"]["max_objects"], config["eval"]["max_detections"]) == (128, 200)
    assert (report["split"], report["training_images"]) == ("holdout", 0)
    assert list(report["per_class"]) == ["<b>", "=1+1"]
    (held,) = (g for g in read_json(run / "audit.json")["findings"] if g["kind"] == "held_out")
    assert held["count"] == report["images"] == 60 - len(images_of(finished, "train"))

    holdout = request(finished)
    holdout.data.eval_split = "holdout"
    scored = mrfpn_jax.score(finished / "data", run / "detections.json", holdout)
    assert scored["AR100"] == report["AR100"] > 0
    assert scored["per_class"] == report["per_class"]

    seen = mrfpn_jax.evaluate(run, {"data.eval_split": "all"})
    assert (seen["images"], seen["training_images"]) == (60, 60 - report["images"])
    assert "both trained on and evaluated" in capsys.readouterr().err


def test_eval_keeps_to_the_held_out_images_when_the_data_moves_and_grows(finished, tmp_path):
    grown = write_files(
        shutil.copytree(finished / "data", tmp_path / "data"), labelled(range(60, 90))
    )
    report = mrfpn_jax.evaluate(finished / "run", {"data.source": grown}, output=tmp_path / "out")
    assert report == read_json(finished / "run/eval.json")


def test_a_run_resumes_without_the_images_that_it_lost(root, finished, capsys):
    first, second = images_of(root, "train")[1:3]
    (root / f"data/{first}.jpg").unlink()
    (root / f"data/{second}.jpg").write_bytes(b"\xff\xd8")
    (root / f"data/{images_of(root, 'eval')[0]}.jpg").unlink()
    report = mrfpn_jax.train(request(root / "data"), root / "run")
    assert (report["step"], report["unreadable_images"]) == (STEPS, 1)
    told = capsys.readouterr().err
    assert re.search(rf"missing.*data/{first}\b", told)
    assert f"data/{second}.jpg" in told
    assert "Skipping image" in told
    before, after = (read_metrics(folder / "run") for folder in (finished, root))
    masked = [line["masked_images"] for line in after]
    assert 2 * 4 <= sum(masked) <= 2 * 7, "two images, in five and a half epochs"
    untouched = np.flatnonzero(masked)[0]
    assert [x["loss"] for x in after[:untouched]] == [x["loss"] for x in before[:untouched]]
    assert not any(line["skipped_steps"] for line in after)


@pytest.mark.parametrize(
    "change", [labelled([99]), {"7.txt": "1 .5 .5 .2 .2"}], ids=["image", "label"]
)
def test_other_labels_are_another_run(root, change):
    with pytest.raises(UserError, match="their labels differ"):
        mrfpn_jax.train(request(write_files(root / "data", change)), root / "run")


def test_when_the_disk_goes_the_run_saves_and_stops(root, monkeypatch):
    shutil.rmtree(root / "run")
    run_steps = trainer.run_steps

    def unplugged(*arguments):
        next_batches = arguments[2]
        stream = (
            batch
            for n, batch in enumerate(next_batches)
            if n != 1 or (root / "data").rename(root / "away")
        )
        return run_steps(*arguments[:2], stream, *arguments[3:])

    monkeypatch.setattr(trainer, "run_steps", unplugged)
    with pytest.raises(UserError, match="over 5 images of all cannot be read"):
        mrfpn_jax.train(request(root / "data"), root / "run")
    monkeypatch.undo()
    done = read_metrics(root / "run")[-1]["step"]
    assert 2 <= done < STEPS
    assert (root / f"run/checkpoints/{done}").exists()
    assert mrfpn_jax.train(request(root / "away"), root / "run")["step"] == STEPS
