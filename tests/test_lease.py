"""One live run to a workdir."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from etils import epath

from mrfpn_jax import UserError, lease
from mrfpn_jax.lease import Lease
from tests.jobs import alone

HOLDER = """
import sys, time
from etils import epath
from mrfpn_jax.lease import Lease
with Lease(epath.Path(sys.argv[1])).held():
    print("held", flush=True)
    time.sleep(600)
"""


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_BEAT_SECONDS", 0.02)
    monkeypatch.setattr(lease, "_SILENT_SECONDS", 1.0)
    return epath.Path(tmp_path / "run")


def elsewhere(workdir, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(lease, "_machine", lambda: "another machine")
        return Lease(workdir)


def eventually_lost(held):
    with pytest.raises(UserError, match="taken over"):  # noqa: PT012
        for _ in range(3000):
            held.require_held()
            yield
            time.sleep(0.01)


def test_a_live_process_blocks_and_a_killed_one_does_not(workdir, capsys):
    with alone(workdir, command=(sys.executable, "-c", HOLDER)) as holder:
        holder.wait_for(lambda: holder.out)
        with (
            pytest.raises(UserError, match=f"in use by process {holder.pid}"),
            Lease(workdir).held(),
        ):
            pass
    with (own := Lease(workdir)).held():
        assert os.listdir(workdir / "locks") == [own.file.name]
    assert os.listdir(workdir) == []
    assert ("Waiting" in capsys.readouterr().err) == (sys.platform != "linux")


def test_a_run_on_another_machine_blocks_while_it_beats(workdir, monkeypatch):
    with (other := elsewhere(workdir, monkeypatch)).held():
        with pytest.raises(UserError, match="in use by"), Lease(workdir).held():
            pass
        other.require_held(look=True)
    assert not workdir.exists()


@pytest.mark.parametrize(("age", "waits"), [(0, True), (3600, False), (None, True)])
def test_a_dead_run_on_another_machine_is_taken_over(workdir, capsys, age, waits):
    (workdir / "locks").mkdir(parents=True)
    holder = {"machine": "another", "host": "node", "pid": 1, "time": time.time() - (age or 0)}
    (workdir / "locks/1-a.json").write_text(json.dumps(holder)[: 9 if age is None else None])
    with (own := Lease(workdir)).held():
        assert os.listdir(workdir / "locks") == [own.file.name]
    assert ("Waiting" in capsys.readouterr().err) == waits


def test_a_run_that_was_taken_for_dead_writes_no_more(workdir, monkeypatch):
    monkeypatch.setattr(lease, "_BEAT_SECONDS", 1000)  # as if it were suspended
    with (own := Lease(workdir)).held():
        own.file.unlink()
        with pytest.raises(UserError, match="taken over"):
            own.require_held(look=True)


def test_an_older_run_that_shows_up_late_wins(workdir):
    with (own := Lease(workdir)).held():
        for beat, _ in enumerate(eventually_lost(own)):
            (workdir / "locks/0-a.json").write_text(str(beat))


def test_of_runs_that_start_at_once_at_most_one_goes_on(workdir):
    def start(barrier):
        barrier.wait()
        try:
            with Lease(workdir).held():
                barrier.wait()
                return 1
        except UserError:
            barrier.wait()
            return 0

    workdir.mkdir()
    with ThreadPoolExecutor(4) as pool:
        assert max(sum(pool.map(start, [Barrier(4)] * 4)) for _ in range(20)) == 1
