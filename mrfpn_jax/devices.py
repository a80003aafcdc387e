"""The devices of all the job's hosts, as one data-parallel mesh."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from mrfpn_jax.compiling import use_compile_cache
from mrfpn_jax.config.parts import is_resnet
from mrfpn_jax.errors import UserError
from mrfpn_jax.hardware import require_no_idle_accelerator
from mrfpn_jax.structures import Tree

BATCH_AXIS = "batch"
_FIRST_CUDA_WITH_BFLOAT16 = 8.0
_CPU_OPTIONS = {
    # XLA's default of 256 bits leaves half of each AVX-512 register unused.
    "xla_cpu_prefer_vector_width": 512,
    # Without its barriers, what is recomputed to save memory is computed early and kept.
    "xla_disable_hlo_passes": "cse_barrier_expander",
}
_BACKEND_OPTIONS = "--xla_backend_extra_options"
_LARGE_STEP_PIXELS = 2**20
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# glibc's mallopt parameters, and values like those it settles on by itself.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_USUAL_MALLOC = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 32 * 2**20, _M_TRIM_THRESHOLD: 64 * 2**20}


class Devices:
    def __init__(self, precision: str = "auto") -> None:
        configure_jax()
        first = visible_devices()[0]
        # GPU hosts compile together, so one that found the program cached would strand the others.
        if first.platform != "gpu" or jax.process_count() == 1:
            use_compile_cache()
        self.count: int = jax.device_count()
        self.kind: str = first.device_kind
        self.is_cpu: bool = first.platform == "cpu"
        self.mesh = jax.make_mesh((self.count,), (BATCH_AXIS,), axis_types=(AxisType.Auto,))
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.sharded = NamedSharding(self.mesh, PartitionSpec(BATCH_AXIS))
        self.dtype = jnp.dtype(best_precision(first) if precision == "auto" else precision)
        self.compiler_options = _CPU_OPTIONS if self.is_cpu else None

    def __str__(self) -> str:
        hosts = f" on {jax.process_count()} hosts" * (jax.process_count() > 1)
        return f"{self.count} x {self.kind}{hosts}, {self.dtype.name}"

    def options_for(self, images: tuple[int, ...], backbone: str) -> dict[str, Any]:
        """What a step on `images` [B, H, W, 3] adds to `compiler_options`.

        Each operation of a large ResNet step keeps all cores busy, so it can be ordered for memory.
        In that order an EfficientNet takes more of it, and longer.
        """
        is_large = (
            self.is_cpu and is_resnet(backbone) and math.prod(images[:3]) > _LARGE_STEP_PIXELS
        )
        return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if is_large else {}

    def require_expected(self, count: int | None) -> None:
        # JAX passes over "cuda" in this list if it sees no GPU, as in a container given none.
        asked_for = (jax.config.values["jax_platforms"] or "").partition(",")[0]
        if self.is_cpu and asked_for != "cpu":
            require_no_idle_accelerator()
            if asked_for:
                raise UserError(
                    f"JAX_PLATFORMS asks for {asked_for}, but there is no such device. In Docker, "
                    "add --gpus all. To train on the CPU, set JAX_PLATFORMS=cpu."
                )
        if count not in (None, self.count):
            raise UserError(
                f"train.devices is {count}, but the job has {self}. Start it on every host."
            )

    def require_even_shares(self, batch_size: int, parts: int = 1) -> None:
        if batch_size % (shares := self.count * parts):
            lower = batch_size // shares * shares
            fits = " or ".join(str(size) for size in (lower, lower + shares) if size)
            each = f", in train.accumulate={parts} parts each" if parts > 1 else ""
            raise UserError(
                f"train.batch_size={batch_size} does not divide among {self.count} devices{each}. "
                f"Set it to {fits}."
            )

    def own_rows(self, batch_size: int) -> list[int]:
        """The rows of each batch that this host loads. On a TPU they need not be adjacent."""
        parts = self.sharded.addressable_devices_indices_map((batch_size,)).values()
        return sorted(row for part in parts if part for row in range(batch_size)[part[0]])

    def shard(self, own_rows: Tree) -> Tree:
        return jax.make_array_from_process_local_data(self.sharded, own_rows)

    def fetch_own_rows(self, batch: Tree) -> Tree:
        """The inverse of `shard`."""

        def fetch(array: jax.Array) -> np.ndarray:
            shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
            return np.concatenate(jax.device_get([shard.data for shard in shards]))

        return jax.tree.map(fetch, batch)

    def replicate(self, tree: Tree) -> Tree:
        """Every host gives the same values."""
        return jax.make_array_from_process_local_data(self.replicated, tree)

    @contextmanager
    def reusing_memory(self, trim: bool = True) -> Iterator[None]:
        """On the CPU, keeps a step's scratch memory for the next step.

        glibc returns large blocks to the kernel, and faulting them in again costs as much as
        the step itself. `trim` gives it back before and after.
        """
        if not (self.is_cpu and _GLIBC):
            yield
            return
        if trim:
            release_memory()
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)
        try:
            yield
        finally:
            for parameter, value in _USUAL_MALLOC.items():
                _GLIBC.mallopt(parameter, value)
            if trim:
                release_memory()


def release_memory() -> None:
    """Returns freed memory to the system. Compiling leaves hundreds of megabytes of it."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def best_precision(device: Any) -> str:
    """bfloat16 where the hardware multiplies in it. On a CPU, XLA emulates it, slowly."""
    capability = getattr(device, "compute_capability", "0")
    # AMD's GPUs give a name here, such as gfx942.
    is_recent_cuda = capability[0].isdigit() and float(capability) >= _FIRST_CUDA_WITH_BFLOAT16
    return "bfloat16" if device.platform == "tpu" or is_recent_cuda else "float32"


def visible_devices() -> list[Any]:
    try:
        return jax.devices()
    except RuntimeError as error:
        raise UserError(f"JAX cannot use this machine's devices: {error}") from error


def configure_jax() -> None:
    # Runs CPU programs on the calling thread: glibc keeps large blocks for the main one alone.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # LLVM would unroll a loop over 16 or 24 channels, and then not vectorise it. XLA takes this
    # option from the environment alone, which may also name a file of flags.
    flags = os.environ.get("XLA_FLAGS", "")
    if _BACKEND_OPTIONS not in flags and not os.path.isfile(flags):
        os.environ["XLA_FLAGS"] = f"{_BACKEND_OPTIONS}=xla_cpu_disable_loop_unrolling {flags}"
