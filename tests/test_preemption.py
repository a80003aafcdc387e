"""Whole runs that are killed, damaged, starved or extended."""

import json
import os
import resource
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import pytest

import mrfpn_jax
from mrfpn_jax import UserError
from mrfpn_jax.config.keys import override
from mrfpn_jax.training import compiled_step
from mrfpn_jax.training.saver import Saver
from tests import tiny
from tests.helpers import digests, flags, read_json, read_metrics
from tests.jobs import SHRUNKEN, alone, checkpoint, logged_step, whole_checkpoints

pytestmark = pytest.mark.usefixtures("quick_compiles")

SAVING = {"train.checkpoint_every": 4}


def outcome(workdir, steps=24):
    best = os.listdir(workdir / "checkpoints/best")
    return (
        checkpoint(workdir, steps),
        [(line["step"], line["loss"]) for line in read_metrics(workdir)],
        [(workdir / name).read_bytes() for name in ("eval.json", "detections.json")],
        best,
        checkpoint(workdir, f"best/{best[0]}", ["model", "ema"]),
    )


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    alone(SHRUNKEN, *flags(SAVING), f"--workdir={workdir}").ends_with(0)
    return workdir


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run [1] #50% é")


@pytest.fixture
def config(monkeypatch):
    tiny.shrink_backbones(monkeypatch)
    config = mrfpn_jax.get_config("quickstart")
    override(config, tiny.SETTINGS | SAVING)
    return config


def half_written(workdir):
    folders = [*workdir.glob("checkpoints/[0-9]*"), *workdir.glob("checkpoints/best/*")]
    return {folder for folder in folders if not (folder / "checkpoint.json").exists()}


def kill(process, workdir, moment, random):
    """A random time after that kind of moment has begun."""
    unfinished, start = half_written(workdir), max(whole_checkpoints(workdir), default=0)
    later = start + random.integers(1, 7)
    begun, longest = {
        "start": (lambda: True, 8),
        "step": (lambda: "Training" in process.err and start < logged_step(workdir) >= later, 0.2),
        "save": (lambda: "Training" in process.err and half_written(workdir) - unfinished, 0.3),
        "evaluation": (lambda: "Evaluating" in process.err, 0.5),
        "best": (lambda: "AP50" in process.err, 0.05),
    }[moment]
    process.wait_for(begun)
    time.sleep(random.uniform(0, longest))
    process.kill()
    process.ends_with(-signal.SIGKILL)


def test_a_killed_run_ends_as_an_unbroken_one(finished, tmp_path):
    random = np.random.default_rng(0)
    command = SHRUNKEN, *flags(SAVING), f"--workdir={tmp_path}"
    for moment in ("step", "save", "evaluation"):
        with alone(*command) as process:
            kill(process, tmp_path, moment, random)
    assert "Resuming from step" in alone(*command).ends_with(0).err
    np.testing.assert_equal(outcome(tmp_path), outcome(finished))
    assert sorted(os.listdir(tmp_path)) == sorted(os.listdir(finished))


@pytest.mark.long
def test_twenty_kills(tmp_path, record_property, monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")  # it takes many steps
    random, steps = np.random.default_rng(1), 240
    settings = tiny.SETTINGS | SAVING | {"train.steps": steps}
    whole, run = tmp_path / "whole", tmp_path / "run"
    command = "--config=quickstart", *flags(settings)
    alone(*command, f"--workdir={whole}").ends_with(0)
    seen = Counter()
    for moment in random.permutation(["start", "step", "save", "evaluation", "best"] * 4):
        with alone(*command, f"--workdir={run}") as process:
            before = half_written(run)
            kill(process, run, moment, random)
        seen[str(moment)] += 1
        seen["left a half-written checkpoint"] += bool(half_written(run) - before)
    record_property("kills", dict(seen))
    alone(*command, f"--workdir={run}").ends_with(0)
    np.testing.assert_equal(outcome(run, steps), outcome(whole, steps))


def test_a_run_in_a_bucket(finished, bucket):
    keeping = flags(SAVING | {"train.keep_checkpoints": 1})
    command = SHRUNKEN, *keeping, "--workdir=gs://tests/my run", "--json"
    with alone(*command, env=bucket.env) as process:
        process.wait_for(lambda: "Training" in process.err)
        process.wait_for(lambda: time.sleep(0.2) or "my run/metrics.jsonl" in bucket.names())
        process.kill()
    with alone(*command, env=bucket.env) as process:
        process.wait_for(lambda: "Training" in process.err)
        process.wait_for(lambda: time.sleep(0.2) or any("/8/" in x for x in bucket.names()))
        process.terminate()
        process.ends_with(143)
    done = alone(*command, env=bucket.env).ends_with(0)
    assert "Resuming from step" in done.err
    assert bucket.read("my run/detections.json") == (finished / "detections.json").read_bytes()
    lines = map(json.loads, bucket.read("my run/metrics.jsonl").splitlines())
    assert [(line["step"], line["loss"]) for line in lines] == outcome(finished)[1]
    kept = {name.split("/")[2] for name in bucket.names() if "/checkpoints/" in name}
    assert kept == {"24", "best"}
    assert not [name for name in bucket.names() if "locks" in name]


@pytest.mark.parametrize(
    ("workdir", "message"),
    [
        ("gs://", "gs://BUCKET"),
        ("gs://a/b*", "cannot hold"),
        ("s3://a/b", "gs://BUCKET"),
        (Path("gs://a/b"), "text like"),
    ],
)
def test_a_path_that_is_no_bucket_does_not_become_a_folder(config, workdir, message):
    with pytest.raises(UserError, match=message):
        mrfpn_jax.train(config, workdir)


def test_a_damaged_checkpoint_and_a_log_that_lags_are_made_again(finished, copy):
    largest = max((copy / "checkpoints/24/ema").rglob("d/*"), key=os.path.getsize)
    largest.write_bytes(largest.read_bytes()[:1000])
    (copy / "metrics.jsonl").write_text('{"step": 1}\n{"st')  # as on a drive that syncs late
    command = SHRUNKEN, "--config.train.keep_checkpoints=2", f"--workdir={copy}"
    said = alone(*command).ends_with(0).err
    assert "checkpoints/24 is damaged" in said
    assert "Resuming from step 20" in said
    np.testing.assert_equal(outcome(copy), outcome(finished))
    assert whole_checkpoints(copy) == [20, 24]


def test_a_full_disk_leaves_the_last_checkpoint_whole(copy, config, monkeypatch):
    shutil.rmtree(copy / "checkpoints/24")
    before, usual = digests(copy / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)
    config.train.keep_checkpoints = 1

    def save_on_a_full_disk(*arguments, save=Saver.save):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, usual[1]))
        save(*arguments)
        arguments[0].wait()

    monkeypatch.setattr(Saver, "save", save_on_a_full_disk)
    try:
        with pytest.raises(UserError, match=r"(?s)File too large.*If the disk is full"):
            mrfpn_jax.train(config, copy)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert digests(copy / "checkpoints") == before
    assert not (copy / "eval.json").exists(), "it was of weights that are gone"


def test_a_disk_with_no_room_is_refused_at_once(config, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (10**9, 10**9, 10**6))
    with pytest.raises(UserError, match=r"need at least \d MB, and .* has 1 MB free"):
        mrfpn_jax.train(config, tmp_path / "new/run")
    assert os.listdir(tmp_path) == []


def test_out_of_memory_names_what_helps_and_leaves_no_run(config, tmp_path, monkeypatch):
    def allocate(*_):
        return jax.numpy.zeros((2**17,) * 3).block_until_ready()

    advice = r"(?s)ran out of memory.*train\.remat.*train\.accumulate"
    monkeypatch.setattr(compiled_step.CompiledStep, "start", lambda *_: None)
    monkeypatch.setattr(compiled_step.CompiledStep, "__call__", allocate)
    with pytest.raises(UserError, match=advice):
        mrfpn_jax.train(config, tmp_path)
    assert os.listdir(tmp_path) == []


def test_a_step_too_large_for_the_host_is_refused(config, tmp_path, monkeypatch):
    monkeypatch.setattr(compiled_step, "host_memory", lambda: 10**6)
    if jax.default_backend() != "cpu":
        pytest.skip("an accelerator does its own refusing")
    with pytest.raises(UserError, match=r"(?s)a step needs .* GB.*train\.remat"):
        mrfpn_jax.train(config, tmp_path)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"JAX_PLATFORMS": ""}, r"has NVIDIA T4, but JAX can use only its CPU"),
        ({"JAX_PLATFORMS": "cuda,cpu", "CUDA_VISIBLE_DEVICES": ""}, "--gpus all"),
        ({}, "train.devices is 8, but the job has 1 x cpu"),
    ],
)
def test_missing_devices_are_reported(tmp_path, env, message):
    if env and jax.default_backend() != "cpu":
        pytest.skip("needs a JAX without an accelerator")
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA T4 (UUID: GPU-1)'")
    tool.chmod(0o755)
    env = env | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    process = alone(SHRUNKEN, "--config.train.devices=8", f"--workdir={tmp_path}/run", env=env)
    assert message in process.ends_with(2).err
    assert (sys.executable in process.err) == ("T4" in message)


@pytest.mark.long
def test_saves_by_elapsed_time(copy, config, monkeypatch):
    shutil.rmtree(copy / "checkpoints/24")
    step = compiled_step.CompiledStep.__call__

    def slow(*arguments):
        time.sleep(1.1)
        return step(*arguments)

    monkeypatch.setattr(compiled_step.CompiledStep, "__call__", slow)
    config.train.update(checkpoint_every=None, checkpoint_seconds=1, log_every=100)
    mrfpn_jax.train(config, copy)
    assert whole_checkpoints(copy) == [22, 23, 24]


def test_a_finished_run_is_extended_on_purpose_only(finished, copy, config, tmp_path):
    with pytest.raises(UserError, match="asks for 24"):
        mrfpn_jax.train(config, copy, extend=True)
    config.train.update(steps=44, keep_checkpoints=1)
    with pytest.raises(UserError, match="add --extend"):
        mrfpn_jax.train(config, copy)
    with pytest.raises(UserError, match="no run to extend"):
        mrfpn_jax.train(config, tmp_path / "other", extend=True)
    report = (copy / "eval.json").rename(tmp_path / "eval.json")
    with pytest.raises(UserError, match="Finish the run's 24 steps first"):
        mrfpn_jax.train(config, copy, extend=True)
    report.rename(copy / "eval.json")

    report = mrfpn_jax.train(config, copy, extend=True)
    assert report["step"] == 44
    assert read_metrics(copy)[:24] == read_metrics(finished)
    rates = [line["learning_rate"] for line in read_metrics(copy)[24:]]
    cosine = 0.004 * (1 + np.cos(np.pi * (np.arange(24, 44) - 2) / 42)) / 2
    assert rates == pytest.approx(cosine * ([0.5] + [1] * 19), rel=1e-4)
    assert whole_checkpoints(copy) == [24, 44]
    np.testing.assert_equal(checkpoint(copy, 24), checkpoint(finished, 24))
    assert read_json(copy / "config.json")["config"]["train"]["extended_from"] == [24]
    for extend in (True, False):
        assert mrfpn_jax.train(config, copy, extend=extend) == report


def test_results_are_not_trained_over_when_the_checkpoints_were_cleared(copy, config):
    shutil.rmtree(copy / "checkpoints")
    assert mrfpn_jax.train(config, copy) == read_json(copy / "eval.json")
    assert not (copy / "checkpoints").exists()
