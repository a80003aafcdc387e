"""The compile cache, as runs that share it see it."""

import os
import subprocess
import sys

from tests.helpers import ROOT

PROGRAM = """
import jax, jax.monitoring
from mrfpn_jax.devices import Devices
Devices()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda name, **_: "cache_hits" in name and print("hit"))
print(jax.jit(lambda x: 2 * x + 1)(3))
"""


def start(home):
    env = os.environ | {"XDG_CACHE_HOME": str(home)}
    command = [sys.executable, "-W", "error::UserWarning", "-c", PROGRAM]
    return subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True)


def output(process):
    return process.communicate()[0].split()


def test_runs_share_it_and_mend_what_a_kill_left(tmp_path):
    for process in [start(tmp_path), start(tmp_path)]:
        assert output(process)[-1] == "7"
    assert output(start(tmp_path)) == ["hit", "7"]
    folder = tmp_path / "mrfpn_jax/xla"
    assert folder.stat().st_mode & 0o077 == 0

    (program,), (time,) = folder.glob("*-cache"), folder.glob("*-atime")
    program.write_bytes(program.read_bytes()[:100])
    time.unlink()
    assert output(start(tmp_path)) == ["7"]
    assert output(start(tmp_path)) == ["hit", "7"]


def test_a_run_needs_no_cache(tmp_path):
    (tmp_path / "file").touch()
    assert output(start(tmp_path / "file")) == ["7"]
