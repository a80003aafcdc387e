"""Whole runs of a small MRFPN, through the command line and through Python."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import mrfpn_jax
from mrfpn_jax.config.keys import override
from mrfpn_jax.data import loader
from mrfpn_jax.main import main
from mrfpn_jax.runs import Workdir
from tests import tiny
from tests.datasets import write_devkit, write_voc
from tests.helpers import (
    ROOT,
    cli,
    digests,
    flags,
    read_json,
    read_metrics,
)
from tests.jobs import ON_CPU, SHRUNKEN, checkpoint

pytestmark = pytest.mark.usefixtures("small_backbones")

ON_FOUR = {**ON_CPU, "JAX_NUM_CPU_DEVICES": "4"}


def tiny_request(**settings):
    config = mrfpn_jax.get_config("quickstart")
    override(config, tiny.SETTINGS | {key.replace("__", "."): v for key, v in settings.items()})
    return config


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    saving = flags({"train.checkpoint_every": 4, "train.keep_checkpoints": 3})
    done = cli(SHRUNKEN, *saving, f"--workdir={workdir}", "--json", "--profile", env=ON_CPU)
    assert json.loads(done.stdout) == read_json(workdir / "eval.json")
    assert re.search(r"(?s)1 x cpu, float32.*Compiled in.*Results are in", done.stderr)
    return workdir


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved")


def test_the_workdir(finished):
    stored, report = read_json(finished / "config.json"), read_json(finished / "eval.json")
    assert (stored["format_version"], stored["class_ids"]) == (1, [1, 2, 3])
    assert stored["config"]["train"]["warmup_steps"] == 2
    assert {"jax", "flax", "mrfpn_jax"} <= stored["versions"].keys()
    assert [report[key] for key in ("step", "weights", "split", "images")] == [
        24,
        "ema",
        "val",
        128,
    ]
    assert list(report["per_class"]) == stored["classes"]
    found = {detection["image_id"] for detection in read_json(finished / "detections.json")}
    assert found == set(range(1_000_000, 1_000_128))

    metrics = read_metrics(finished)
    assert [line["step"] for line in metrics] == list(range(1, 25))
    assert metrics[-1]["loss"] == pytest.approx(metrics[-1]["class_loss"] + metrics[-1]["box_loss"])
    assert metrics[-1]["loss"] < metrics[0]["loss"]
    assert sorted(os.listdir(finished / "checkpoints")) == ["16", "20", "24", "best"]
    assert len(os.listdir(finished / "checkpoints/best")) == 1


def traced(folder):
    (file,) = folder.glob("profile/plugins/profile/*/perfetto_trace.json.gz")
    assert list(file.parent.glob("*.xplane.pb")), "TensorBoard's"
    return [
        event.get("name", "")
        for event in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    ]


def test_the_profile_holds_three_steps(finished):
    names = traced(finished)
    assert names.count("batch") == 3
    assert any("fusion" in name for name in names)


def test_four_devices_score_like_one(copy):
    options = SHRUNKEN, f"--workdir={copy}", f"--output={copy}/4", "--json", "--profile"
    report = json.loads(cli("eval", *options, env=ON_FOUR).stdout)
    assert "batch" in traced(copy / "4")
    assert report["AR100"] == pytest.approx(read_json(copy / "eval.json")["AR100"], abs=1e-3)
    assert len(read_json(copy / "4/detections.json")) == len(read_json(copy / "detections.json"))


@pytest.mark.long
def test_four_devices_give_the_losses_of_one_and_gather_no_activations(record_property):
    command = [sys.executable, "-m", "tests.tiny"]
    (one, _), (four, collectives) = (
        json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | env))
        for env in (ON_CPU, ON_FOUR)
    )
    record_property("error", float(np.abs(np.divide(four, one) - 1).max()))
    assert four == pytest.approx(one, rel=1e-8)
    assert {kind for kind, _, _ in collectives} == {"all-reduce"}
    # Weights and statistics have no axis of the batch's length.
    assert not [x for _, shapes, _ in collectives for x in shapes if len(x) > 2 and x[0] == 12]


def test_a_batch_that_does_not_divide(tmp_path):
    done = cli(
        SHRUNKEN, "--config.train.batch_size=6", f"--workdir={tmp_path}", status=2, env=ON_FOUR
    )
    assert "Set it to 4 or 8" in done.stderr


def test_a_finished_run_says_so_and_is_left_alone(copy, capsys):
    before = digests(copy)
    assert mrfpn_jax.train(tiny_request(train__log_every=7), copy) == read_json(copy / "eval.json")
    assert "finished" in capsys.readouterr().err
    assert digests(copy) == before


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"seed": 1}, "seed: 0 there, 1 now"),
        ({"train__steps": 48}, "train.steps: 24 there, 48 now"),
        ({"train__learning_rate": None}, "train.learning_rate: 0.004 there"),
        ({"data__train_split": "val", "data__eval_split": "train"}, "their labels differ"),
    ],
)
def test_a_different_run_is_refused(copy, setting, message):
    before = digests(copy)
    with pytest.raises(mrfpn_jax.UserError, match=message):
        mrfpn_jax.train(tiny_request(**setting), copy)
    assert digests(copy) == before


def test_someone_elses_folder_is_refused(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("theirs")
    with pytest.raises(mrfpn_jax.UserError, match="Pick another --workdir"):
        mrfpn_jax.train(tiny_request(), tmp_path)


def test_a_run_that_started_while_this_one_read_its_data_is_not_overwritten(finished, tmp_path):
    late = Workdir(tmp_path)
    assert late.read_if_started() is None
    first = Workdir(finished).read()
    Workdir(tmp_path).write(first)
    with pytest.raises(mrfpn_jax.UserError, match="holds a different run"):
        late.require_no_other(replace(first, fingerprints={"train": "other", "eval": "other"}))
    assert late.read().fingerprints == first.fingerprints


def test_a_run_killed_in_its_last_evaluation_repeats_only_that(copy, finished):
    (copy / "eval.json").unlink()
    report = mrfpn_jax.train(tiny_request(), copy)
    assert report["AR100"] == pytest.approx(read_json(finished / "eval.json")["AR100"], abs=1e-3)
    assert read_metrics(copy) == read_metrics(finished)


def test_eval_of_other_weights_or_data_keeps_the_runs_results(copy, tmp_path):
    own = (copy / "eval.json").read_bytes()
    assert mrfpn_jax.evaluate(copy, tiny.SETTINGS, checkpoint=16)["step"] == 16
    other = write_voc(tmp_path / "other", {"val": {"a": [("triangle", 5, 5, 50, 50, 0)]}})
    report = mrfpn_jax.evaluate(copy, {"data.source": str(other)}, checkpoint="best")
    assert report["step"] == int(*os.listdir(copy / "checkpoints/best"))
    assert [name for name, ap in report["voc_per_class"].items() if ap is not None] == ["triangle"]
    assert (copy / "eval.json").read_bytes() == own
    assert len(os.listdir(copy / "evaluations")) == 2
    with pytest.raises(mrfpn_jax.UserError, match="fixed by the run"):
        mrfpn_jax.evaluate(copy, {"model.neck.cam": False})
    with pytest.raises(mrfpn_jax.UserError, match="Choose from: 16, 20, 24, last, best"):
        mrfpn_jax.evaluate(copy, checkpoint=5)


def test_nan_batches_leave_the_state_as_it_was_and_then_stop_the_run(copy, monkeypatch, capsys):
    for step in ("20", "24"):
        shutil.rmtree(copy / "checkpoints" / step)
    place_boxes = loader.place_boxes

    def poisoned(*arguments):
        boxes, visible = place_boxes(*arguments)
        return boxes * np.nan, visible

    monkeypatch.setattr(loader, "place_boxes", poisoned)
    (copy / "eval.json").unlink()
    mrfpn_jax.train(tiny_request(), copy)
    assert [line["skipped_steps"] for line in read_metrics(copy)[16:]] == [1] * 8
    np.testing.assert_equal(checkpoint(copy, 24), checkpoint(copy, 16))

    assert main([SHRUNKEN, f"--workdir={copy}/fresh"]) == 1
    assert "Stopped at step 10: box_loss was not finite" in capsys.readouterr().err


def test_the_papers_voc_run_ends_in_files_for_the_server(tmp_path, capsys):
    small = {**tiny.SETTINGS, "model.backbone": "efficientnet_b0", "model.pretrained": False}
    small |= {"data.source": write_devkit(tmp_path / "VOCdevkit"), "data.image_size": "128,160"}
    small |= {"train.steps": 2, "train.ema_decay": 0, "train.precision": "bfloat16"}
    assert main(["--config=mrfpn_d1_voc", *flags(small), f"--workdir={tmp_path}/run"]) == 0
    said = capsys.readouterr()
    assert "AdamW does much better" in said.err
    assert "no score. Send voc_results.tar.gz" in said.out
    report = read_json(tmp_path / "run/eval.json")
    assert (report["AP"], report["images"], report["weights"]) == (None, 2, "model")
    assert [line["skipped_steps"] for line in read_metrics(tmp_path / "run")] == [0, 0]
    shutil.unpack_archive(tmp_path / "run/voc_results.tar.gz", tmp_path, filter="data")
    found = [detection["category_id"] for detection in read_json(tmp_path / "run/detections.json")]
    assert found
    for class_id, name in ((1, "cat"), (2, "dog")):
        text = (tmp_path / f"results/VOC2012/Main/comp4_det_test_{name}.txt").read_text()
        assert {line.split()[0] for line in text.splitlines()} <= {"2008_000004", "2008_000005"}
        assert text.count("\n") == found.count(class_id)
