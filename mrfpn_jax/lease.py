"""Keeps two live runs out of one workdir, on storage that has no locks.

Each run keeps rewriting a file of its own in `locks/`. One that stops changing belongs to a dead
run. A run whose file is gone has been taken for dead, and must write no more.
"""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from etils import epath

from mrfpn_jax.console import printable, say
from mrfpn_jax.errors import UserError
from mrfpn_jax.files import children, in_bucket, storage_errors
from mrfpn_jax.hosts.group import Hosts

LOCKS = "locks"
_BEAT_SECONDS, _SILENT_SECONDS = 5.0, 30.0
_NFS_CACHE_SECONDS = 60
_LONG_DEAD_SECONDS = 600  # far more than two machines' clocks differ by


def _machine() -> str | None:
    """Equal for two processes only if they see the same process ids."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    return None


def _started(pid: int) -> float | None:
    """Seconds after boot, which a clock that is set does not change. None if it has ended."""
    with suppress(psutil.NoSuchProcess):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return process.create_time() - psutil.boot_time()
    return None


class Lease:
    def __init__(self, workdir: epath.Path) -> None:
        self._workdir = workdir
        # Names sort by age, and of two runs that meet late the older goes on.
        self.file = workdir / LOCKS / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
        pid = os.getpid()
        self._holder = {"host": socket.gethostname(), "pid": pid, "started": _started(pid)}
        self._holder["machine"] = _machine()
        self._released, self._is_lost = threading.Event(), False

    @contextmanager
    def held(self) -> Iterator[None]:
        beating = threading.Thread(target=self._keep_beating, daemon=True)
        with storage_errors(self._workdir):
            made = self._new_folders()
        try:
            with storage_errors(self._workdir):
                self._take()
            beating.start()
            yield
        finally:
            self._released.set()
            if beating.is_alive():
                beating.join()
            with suppress(Exception):  # a file that stays only delays the next start
                self.file.unlink(missing_ok=True)
                for folder in made:
                    os.rmdir(folder)

    def require_held(self, look: bool = False) -> None:
        """`look` asks the storage, for a process that may just have been woken."""
        if self._is_lost or (look and not self.file.exists()):
            self._is_lost = True
            raise UserError(
                f"Another run has taken over {self._workdir}, or its {LOCKS} folder was removed. "
                "This one stops, and writes nothing more."
            )

    def _new_folders(self) -> list[epath.Path]:
        """A run that cannot start leaves no empty folder behind. A bucket has none."""
        if in_bucket(self._workdir):
            return []
        locks, *above = self.file.parents
        return [locks, *(folder for folder in above if not folder.exists())]

    def _take(self) -> None:
        for file, contents in self._others().items():
            self._require_dead(file, contents)
            file.unlink(missing_ok=True)
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self._beat()
        # Each writes before it looks, so of two that start at once, at least one sees the other.
        if self._others():
            raise UserError(f"Another run has just started in {self._workdir}.")

    def _others(self) -> dict[epath.Path, bytes]:
        found = {}
        for file in children(self.file.parent):
            with suppress(FileNotFoundError):
                if file != self.file and file.suffix == ".json":
                    found[file] = file.read_bytes()
        return found

    def _require_dead(self, file: epath.Path, contents: bytes) -> None:
        holder: dict[str, Any] = {}
        with suppress(ValueError):  # it is being written, or was when its run was killed
            holder = json.loads(contents)
        if holder.get("machine") and holder["machine"] == self._holder["machine"]:
            started = _started(holder["pid"])
            is_alive = started is not None and abs(started - holder["started"]) < 2
        else:
            age = time.time() - holder.get("time", time.time())
            is_alive = age < _LONG_DEAD_SECONDS and self._changes(file, contents)
        if is_alive:
            who = f"process {holder['pid']} on {holder['host']}" if holder else "another run"
            raise UserError(
                f"{self._workdir} is in use by {printable(who)}. "
                "Stop that run, or pick another --workdir."
            )

    def _changes(self, file: epath.Path, contents: bytes) -> bool:
        say(f"Waiting up to {_SILENT_SECONDS:.0f} s, to see that the last run here has ended...")
        deadline = time.monotonic() + _SILENT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_BEAT_SECONDS / 5)
            if (now := self._others().get(file)) != contents:
                return now is not None
        return False

    def _beat(self) -> None:
        self.file.write_text(json.dumps({**self._holder, "time": time.time()}))

    def _keep_beating(self) -> None:
        before: dict[epath.Path, bytes] = {}
        while not (self._released.wait(_BEAT_SECONDS) or self._is_lost):
            # Storage that fails is reported by the next save.
            with suppress(Exception):
                self.require_held(look=True)
                self._beat()
                # A drive that syncs late may show an older run only now.
                now = self._others()
                if any(f < self.file and now[f] != before.get(f, now[f]) for f in now):
                    self._is_lost = True
                before = now


@contextmanager
def leased(workdir: epath.Path, hosts: Hosts, patience: float) -> Iterator[Lease | None]:
    """The lead holds the workdir. Seeing its file shows the others that they have the same one."""
    with ExitStack() as stack:
        lease = Lease(workdir) if hosts.is_lead else None

        def take() -> str:
            assert lease
            stack.enter_context(lease.held())
            return lease.file.name

        file = workdir / LOCKS / hosts.on_lead(take)
        deadline = time.monotonic() + min(patience, _NFS_CACHE_SECONDS)
        with hosts.together(), storage_errors(workdir):
            while not (lease or file in children(file.parent)):
                if time.monotonic() > deadline:
                    raise UserError(
                        f"{workdir} is not the folder that host 0 writes to. All hosts need one "
                        "--workdir, in a bucket or on a shared file system."
                    )
                time.sleep(1)
        yield lease
