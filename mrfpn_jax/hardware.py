"""What this machine has, whether or not JAX can use it."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from mrfpn_jax.errors import UserError, gist

_PCI_DEVICES = Path("/sys/bus/pci/devices")
# Google's vendor id, with the device ids of TPU v2 to 7x.
_TPUS = {("0x1ae0", f"0x00{device}") for device in ("27", "56", "5e", "62", "63", "6f", "76")}
_CONTAINER_MEMORY = Path("/sys/fs/cgroup/memory.max")
_NVIDIA_SMI_SECONDS = 30


def has_tpu() -> bool:
    return any(
        (vendor.read_text().strip(), vendor.with_name("device").read_text().strip()) in _TPUS
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )


def _nvidia_gpu() -> str | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return None
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, timeout=_NVIDIA_SMI_SECONDS
        ).stdout
    except subprocess.TimeoutExpired:
        return "a GPU whose driver does not answer"
    if "version mismatch" in listing:
        return "a GPU whose driver was updated, and needs a reboot"
    return listing.partition(" (UUID")[0].partition(": ")[2] if listing.startswith("GPU") else None


def require_no_idle_accelerator() -> None:
    """For a run that is about to start on the CPU without having asked for it."""
    found, extra = ("a TPU", "tpu") if has_tpu() else (_nvidia_gpu(), "cuda12")
    if found:
        raise UserError(
            f"This machine has {found}, but JAX can use only its CPU. Run:\n"
            f"  {shlex.quote(sys.executable)} -m pip install --upgrade 'jax[{extra}]'\n"
            "If that is installed, JAX has printed its reason above; an LD_LIBRARY_PATH that "
            "names another CUDA is a common one. To train on the CPU, set JAX_PLATFORMS=cpu."
        )


def host_memory() -> int:
    """The most bytes that a process could get."""
    memory = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # no container, or one with no limit
        memory = min(memory, int(_CONTAINER_MEMORY.read_text()))
    return memory + psutil.swap_memory().total


@contextmanager
def explaining_lack_of_memory(task: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        is_xlas = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
        if isinstance(error, UserError) or not (is_xlas or isinstance(error, MemoryError)):
            raise
        raise UserError(f"{task} ran out of memory: {gist(error)}\n{advice}") from error
