"""The launchers, against stand-ins for gcloud, Slurm and the trainer."""

import json
import os
import shlex
import signal
import sys

import pytest

from tests.helpers import ROOT
from tests.jobs import Process

AWKWARD = ["--config.data.source=my data's $(touch pwned) `x`; *", '--a="é"\n\\', "~", ""]
# Stands in for Python: notes its call, then ends as the next line of `plan` says.
TRAINER = f"""#!{sys.executable}
import json, os, signal, sys, time
if sys.argv[1] == "-c":
    exec(sys.argv[2])
    sys.exit()
notes, rank = os.environ["NOTES"], int(os.environ.get("JAX_PROCESS_ID", 0))
attempt = sum(name.endswith(f"-{{rank}}.call") for name in os.listdir(notes))
ending = json.loads(os.environ["PLAN"])[attempt][rank]
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: sys.exit(128 + number))
with open(f"{{notes}}/draft{{rank}}", "w") as file:
    json.dump(sys.argv[1:], file)
os.rename(file.name, f"{{notes}}/{{attempt}}-{{rank}}.call")
if ending == "pre-empted":
    open(f"{{notes}}/state", "w").write("SUSPENDED")
    ending = 143
time.sleep(600 if ending == "runs" else 0.3)
sys.exit(ending)
"""
# A pod of two workers, each a folder.
GCLOUD = f"""#!{sys.executable}
import os, shutil, subprocess, sys
from pathlib import Path
notes, verb = Path(os.environ["NOTES"]), sys.argv[4]
state, workers = notes / "state", [notes / "pod/0", notes / "pod/1"]
print(verb, file=open(notes / "verbs", "a"))
if verb == "create":
    state.write_text("ACTIVE")
    for worker in workers:
        worker.mkdir(parents=True)
elif verb == "delete":
    state.unlink()
    shutil.rmtree(notes / "pod")
elif verb == "list" and state.exists():
    print(state.read_text())
for rank, worker in enumerate(workers):
    if verb == "scp":
        shutil.copy(sys.argv[5], worker)
    elif verb == "ssh":
        command = sys.argv[-1].removeprefix("--command=")
        os.environ["JAX_PROCESS_ID"] = str(rank)
        subprocess.run(["bash", "-c", command], cwd=worker)
"""
# For uv and venv, on a worker.
PYTHON3 = """#!/bin/sh
case "$2 $4" in
"uv find") echo "$0" ;;
venv*) mkdir -p "$3/bin"; ln -s /bin/true "$3/bin/pip"; ln -s "$NOTES/trainer" "$3/bin/python" ;;
esac
"""
TOOLS = {
    "trainer": TRAINER,
    "gcloud": GCLOUD,
    "python3": PYTHON3,
    "sbatch": '#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done\nSLURM_JOB_ID=7 exec bash "$@"',
    "srun": '#!/bin/sh\nshift\nexec "$@"',
    "scontrol": '#!/bin/sh\necho "$@"',
}
BUCKET = "--workdir=gs://b/run"


@pytest.fixture
def launch(tmp_path):
    (tools := tmp_path / "bin").mkdir()
    for name, text in TOOLS.items():
        (tools / name).write_text(text)
        (tools / name).chmod(0o755)
    (tmp_path / "trainer").symlink_to(tools / "trainer")

    def start(script, *arguments, plan=(), **env):
        env |= {"PATH": f"{tools}:{os.environ['PATH']}", "PYTHON": str(tools / "trainer")}
        env |= {"NOTES": str(tmp_path), "PLAN": json.dumps(plan), "POLL_SECONDS": "0.05"}
        return Process([ROOT / "launch" / script, *arguments], env)

    return start


def calls(folder):
    return [json.loads(file.read_text()) for file in sorted(folder.glob("*.call"))]


def test_local_passes_arguments_unchanged(launch, tmp_path):
    launch("local.sh", 3, *AWKWARD, plan=[[0, 0, 0]]).ends_with(0)
    assert calls(tmp_path) == [["-m", "mrfpn_jax.main", *AWKWARD]] * 3


def test_local_ends_with_the_first_failure(launch):
    launch("local.sh", 2, "x", plan=[["runs", 2]]).ends_with(2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_local_passes_a_stop_on(launch, tmp_path, number):
    with launch("local.sh", 2, "x", plan=[["runs", "runs"]]) as job:
        job.wait_for(lambda: len(calls(tmp_path)) == 2)
        job.send_signal(number)
        job.ends_with(128 + number)


@pytest.mark.parametrize(
    ("status", "restarts", "requeued"),
    [(0, 0, False), (1, 0, False), (2, 0, False), (143, 99, True), (75, 0, True), (134, 20, False)],
)
def test_slurm_requeues_only_what_can_resume(launch, tmp_path, status, restarts, requeued):
    env = {"plan": [[status]], "SLURM_RESTART_COUNT": str(restarts)}
    job = launch("slurm.sh", "--nodes=2", "--", *AWKWARD, **env).ends_with(status)
    assert job.out == "requeue 7\n" * requeued
    assert calls(tmp_path) == [["-m", "mrfpn_jax.main", *AWKWARD]]


@pytest.mark.parametrize(
    ("plan", "status", "pods"),
    [
        ([["pre-empted", 143], [75, 134], [0, 0]], 0, 2),
        ([[75, 2]], 2, 1),
        ([[137, 75]] * 2, 75, 1),
    ],
)
def test_a_pod_comes_back_and_is_deleted_at_the_end(launch, tmp_path, plan, status, pods):
    launch("tpu.sh", "a", "zone", BUCKET, *AWKWARD, plan=plan, MAX_RESTARTS="1").ends_with(status)
    assert calls(tmp_path) == [["-m", "mrfpn_jax.main", BUCKET, *AWKWARD]] * 2 * len(plan)
    verbs = (tmp_path / "verbs").read_text().split()
    assert (verbs.count("create"), verbs.count("delete"), verbs[-1]) == (pods, pods, "delete")
    assert not list(tmp_path.rglob("pwned"))


def test_a_pod_needs_a_bucket(launch):
    assert "gs://" in launch("tpu.sh", "a", "zone", "--config=mrfpn_d1_pod").ends_with(2).err


@pytest.mark.parametrize(
    ("script", "own"), [("local.sh", [2]), ("slurm.sh", ["--"]), ("tpu.sh", ["a", "zone"])]
)
def test_a_dry_run_only_prints(launch, tmp_path, script, own):
    printed = launch(script, "--dry-run", *own, BUCKET, AWKWARD[0]).ends_with(0).out
    words = shlex.split(printed)
    commands = [word for word in words if word.startswith("--command=")]
    assert AWKWARD[0] in (shlex.split(commands[-1]) if commands else words)
    assert sorted(os.listdir(tmp_path)) == ["bin", "trainer"]
    assert "[--dry-run]" in launch(script).ends_with(2).err
