"""Jobs of two processes: the same results as one, and a quick end when something is wrong."""

import json
import re
import shutil
import signal
import sys
import time

import numpy as np
import pytest
from PIL import Image

from mrfpn_jax import UserError
from mrfpn_jax.data.plan import Plan
from mrfpn_jax.errors import Interrupted
from mrfpn_jax.hosts import joining
from tests.datasets import coco, scene, write_files, write_picture
from tests.helpers import flags, read_json, read_metrics
from tests.jobs import SHRUNKEN, alone, hosts, logged_step, whole_checkpoints

pytestmark = pytest.mark.usefixtures("quick_compiles")

BATCH, STEPS, HALF_EMPTY_STEPS, IMAGES = 8, 14, 2, 40
ABORTED = -signal.SIGABRT  # JAX's own way to end a process whose peer is gone
MODELS = {
    "one-stage": {},
    "two-stage": {
        "model.backbone": "resnet18",
        "model.neck.name": "fpn",
        "model.head.name": "mask_rcnn",
        "model.stochastic_depth": 0,
        "model.head.roi_samples": 16,
        "model.head.train_proposals": 32,
        "eval.proposals": 50,
        "eval.max_detections": 20,
        "train.learning_rate": 1e-3,
    },
}


def write_data(root):
    """In the first steps the second host gets empty images alone. 13 are evaluated."""
    draws = Plan(np.tile((60, 80), (IMAGES, 1)), (128, 128), BATCH, 0, STEPS).draws()
    empty = {draws[n].image for n in range(HALF_EMPTY_STEPS * BATCH) if n % BATCH >= BATCH // 2}
    random = np.random.default_rng(0)
    for split, count in (("train", IMAGES), ("valid", 13)):
        images = {}
        (root / split).mkdir(parents=True)
        for n in range(count):
            pixels, name = np.array(scene((split, n))) // 3, f"{n:02}.png"
            images[name] = []
            for x in (2, 42) * (split == "valid" or n not in empty):
                y, w, h = random.integers((2, 20, 20), (25, 34, 34)).tolist()
                pixels[y : y + h, x : x + w] = 255
                outline = [x, y, x + w, y, x + w, y + h, x, y + h]
                images[name].append({"bbox": [x, y, w, h], "segmentation": [outline]})
            Image.fromarray(pixels).save(root / split / name)
        write_files(root / split, {"_annotations.coco.json": coco(images, {1: "white"})})
    return root


def command(source, workdir, **settings):
    usual = {"data.source": source, "train.batch_size": BATCH, "train.steps": STEPS}
    return [SHRUNKEN, *flags(usual | settings), f"--workdir={workdir}", "--json"]


@pytest.mark.parametrize(
    ("model", "devices"),
    [("one-stage", 1), *(pytest.param(model, 2, marks=pytest.mark.long) for model in MODELS)],
)
def test_a_run_goes_between_two_hosts_and_one(tmp_path, model, devices, record_property):
    data, whole, run = write_data(tmp_path / "data"), tmp_path / "whole", tmp_path / "run"
    settings = MODELS[model] | {"train.stall_seconds": 60, "train.checkpoint_every": 4}
    alone(*command(data, whole, **settings)).ends_with(0)
    same = command(data, run, **settings)

    with hosts(same, same, devices=devices) as (lead, other):
        lead.wait_for(lambda: whole_checkpoints(run))
        other.kill()
        killed_at = time.monotonic()
        assert re.search("died|stalled", lead.ends_with(75, ABORTED).err)
        record_property("seconds to notice", time.monotonic() - killed_at)
    assert f"{2 * devices} x cpu on 2 hosts" in lead.err
    assert "Devices" not in other.err
    ours, theirs = ([x["loss"] for x in read_metrics(x)[:4]] for x in (run, whole))
    record_property("errors", np.abs(np.divide(ours, theirs) - 1).tolist())
    assert ours == pytest.approx(theirs, rel=1e-5)

    first = whole_checkpoints(run)[-1]
    (run / "metrics.jsonl").unlink()  # the checkpoint has its own copy
    with alone(*same) as one:
        one.wait_for(lambda: logged_step(run) > first)
        one.send_signal(signal.SIGINT)
        assert f"Resuming from step {first}" in one.ends_with(130).err
    second = logged_step(run)

    if devices > 1:  # a signal to the host that writes nothing stops both, at one step
        with hosts(same, same, devices=devices) as (lead, other):
            lead.wait_for(lambda: logged_step(run) > second)
            other.terminate()
            said = {re.search(r"at step (\d+)", x.ends_with(143).err)[1] for x in (lead, other)}
        assert whole_checkpoints(run)[-1:] == [*map(int, said)] == [logged_step(run)]

    with hosts(same, same, devices=devices) as (lead, other):
        assert other.ends_with(0).out == ""
        report = json.loads(lead.ends_with(0).out)
    assert "Resuming from step" in lead.err
    ours, theirs = read_metrics(run), read_metrics(whole)
    assert [x["step"] for x in ours] == list(range(1, STEPS + 1))
    assert ours[second]["loss"] == pytest.approx(theirs[second]["loss"], rel=0.05)

    again = alone("eval", *same, f"--output={tmp_path}/one").ends_with(0)
    figures = [key for key in report if re.match("(mask_)?A[PR]", key)]
    record_property("AP", (report["AP"], json.loads(again.out)["AP"]))
    assert report["images"] == 13
    assert report["AP50"] > 0
    assert [report[key] for key in figures] == pytest.approx(
        [json.loads(again.out)[key] for key in figures], abs=1e-6
    )
    two, one = (read_json(folder / "detections.json") for folder in (run, tmp_path / "one"))
    assert [x["image_id"] for x in two] == [x["image_id"] for x in one]
    if model == "two-stage":
        scoring = ["eval", *same, f"--output={tmp_path}/two"]
        with hosts(scoring, scoring, devices=devices) as (lead, other):
            assert json.loads(lead.ends_with(0).out) == report


def test_hosts_that_differ_are_refused_before_compiling(tmp_path):
    ours = write_data(tmp_path / "ours")
    theirs = shutil.copytree(ours, tmp_path / "theirs")
    write_picture(theirs / "train/07.png", seed="another picture")
    run = tmp_path / "run"
    with hosts(command(ours, run), command(theirs, run, seed=1)) as job:
        for process in job:
            assert "seed: 0 on host 0, 1 on host 1" in process.ends_with(2).err
            assert "the train image files" in process.err
            assert "Compiling" not in process.err
    assert not run.exists()


@pytest.mark.long
def test_hosts_need_one_workdir(tmp_path):
    data, quick = write_data(tmp_path / "data"), {"train.stall_seconds": 20}
    with hosts(*(command(data, tmp_path / name, **quick) for name in "ab")) as job:
        for process in job:
            assert "is not the folder that host 0 writes to" in process.ends_with(2).err


def test_a_host_that_never_arrives_ends_the_job(tmp_path):
    with hosts(command("shapes", tmp_path, **{"train.stall_seconds": 10})) as (lead,):
        assert "Not all of the job's hosts have arrived in 10 s" in lead.ends_with(75).err


def exchanges():
    """Run by each of two hosts."""
    with joining.joined(stall_seconds=10) as job:
        host = int(not job.is_lead)
        sent = {"text": "é" * 20_000 * host, "rows": np.full((host, 4), 0.1)}
        assert [len(x["text"]) for x in job.gather(sent)] == [0, 20_000]
        assert job.gather(sent)[1]["rows"].tolist() == [[0.1] * 4]
        bits = {"a": np.array([-0.0, np.nan, 1e-45], "f"), "b": np.array(-7, np.int32)}
        copied = job.copy_from_lead(bits if job.is_lead else None, bits)
        assert [x.tobytes() for x in copied.values()] == [x.tobytes() for x in bits.values()]

        with job.together():  # as a long compile on one host would
            time.sleep(12 * host)

        def batches():
            yield from range(5 if host else 9)
            raise UserError("the disk went")

        taken = []
        with pytest.raises(UserError, match="^the disk" if host else "^On host 1: the disk"):
            taken += job.polled(batches(), 9)
        assert taken == [0, 1, 2, 3, 4]

    with joining.joined(stall_seconds=10) as job, job.stopping_on_signals():
        taken = []
        with pytest.raises(Interrupted):  # noqa: PT012
            for batch in job.polled(iter(range(9)), 9):
                taken.append(batch)
                for _ in range(2 * host * (batch == 2)):  # a second SIGTERM changes nothing
                    signal.raise_signal(signal.SIGTERM)
        assert taken == [0, 1, 2, 3]

    with joining.joined(stall_seconds=10) as job, job.watching("step"):
        for _ in job.polled(iter(range(9)), 9):
            time.sleep(1000 * host)


def test_hosts_exchange_values_and_errors_and_notice_a_stall():
    script = (sys.executable, "-c", "from tests.test_hosts import exchanges; exchanges()")
    with hosts([], [], command=script) as job:
        messages = "".join(process.ends_with(75, ABORTED).err for process in job)
    assert "A host has stalled: no step has ended in 10 s" in messages


@pytest.mark.parametrize(
    ("environment", "tpu", "expected"),
    [
        ({}, False, None),
        ({"SLURM_NTASKS": "8", "SLURM_JOB_ID": "1"}, False, None),
        ({"SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_NUM_NODES": "1"}, False, None),
        ({"SLURM_STEP_NUM_TASKS": "16", "SLURM_STEP_NUM_NODES": "2"}, False, {}),
        (
            {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"},
            False,
            {"local_device_ids": []},
        ),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, False, {}),
        ({}, True, {}),
        ({"JAX_PLATFORMS": "cpu"}, True, None),
        ({"TPU_SKIP_MDS_QUERY": "1"}, True, None),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, True, None),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_SKIP_MDS_QUERY": "1"}, True, {}),
    ],
)
def test_which_processes_join_others(environment, tpu, expected, monkeypatch):
    monkeypatch.setattr(joining, "has_tpu", lambda: tpu)
    assert joining.cluster_arguments(environment) == expected


@pytest.mark.parametrize(
    "values", [("a:1", "2", "2"), ("a", "2", "0"), ("a:1", "two", "0"), ("a:1", "2")]
)
def test_a_mistyped_job_is_named(values):
    names = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
    with pytest.raises(UserError, match="HOST:PORT"):
        joining.cluster_arguments(dict(zip(names, values, strict=False)))
