"""Jobs as real processes on loopback, to be watched and killed."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager

import orbax.checkpoint as ocp

from tests.helpers import COMMAND, ROOT, free_port

ON_CPU = {"JAX_PLATFORMS": "cpu"}  # only there is a run the same to the bit
SHRUNKEN = "--config=tests/shrunken.py"
PATIENCE = 600


class Process(subprocess.Popen):
    def __init__(self, command, env):
        self._out, self._err = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        streams = {"stdout": self._out, "stderr": self._err}
        super().__init__(list(map(str, command)), cwd=ROOT, env=os.environ | env, **streams)

    @property
    def out(self):
        return os.pread(self._out.fileno(), 2**24, 0).decode()

    @property
    def err(self):
        return os.pread(self._err.fileno(), 2**24, 0).decode(errors="replace")

    def wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.poll() is None, self.err[-3000:]
            assert time.monotonic() < deadline, self.err[-3000:]
            time.sleep(0.005)

    def ends_with(self, *statuses):
        assert self.wait(PATIENCE) in statuses, self.err[-3000:]
        assert "Traceback" not in self.err, self.err[-3000:]
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()


def alone(*arguments, env=None, command=COMMAND):
    return Process([*command, *arguments], ON_CPU | (env or {}))


@contextmanager
def hosts(*arguments, devices=1, count=2, command=COMMAND):
    """A process for each list of `arguments`, in a job of `count`."""
    address = f"127.0.0.1:{free_port()}"
    shared = {
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "JAX_NUM_PROCESSES": str(count),
        "JAX_NUM_CPU_DEVICES": str(devices),
    }
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                alone(*own, env=shared | {"JAX_PROCESS_ID": str(n)}, command=command)
            )
            for n, own in enumerate(arguments)
        ]


def logged_step(workdir):
    log = workdir / "metrics.jsonl"
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return json.loads(lines[-1])["step"] if lines else 0


def whole_checkpoints(workdir):
    return sorted(int(x.parent.name) for x in workdir.glob("checkpoints/*/checkpoint.json"))


def checkpoint(workdir, step, parts=("model", "ema", "optimizer")):
    """Read by Orbax alone."""
    with ocp.StandardCheckpointer() as checkpointer:
        return {p: checkpointer.restore(workdir / "checkpoints" / str(step) / p) for p in parts}
