"""The devices of this host, as one data-parallel mesh."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from mrfpn_jax.compiling import use_compile_cache
from mrfpn_jax.config.parts import is_resnet
from mrfpn_jax.errors import UserError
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
        _configure_jax()
        first = jax.devices()[0]
        self.count: int = jax.device_count()
        self.kind: str = first.device_kind
        self.is_cpu: bool = first.platform == "cpu"
        self.mesh = jax.make_mesh((self.count,), (BATCH_AXIS,), axis_types=(AxisType.Auto,))
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.sharded = NamedSharding(self.mesh, PartitionSpec(BATCH_AXIS))
        self.dtype = jnp.dtype(best_precision(first) if precision == "auto" else precision)
        self.compiler_options = _CPU_OPTIONS if self.is_cpu else None

    def __str__(self) -> str:
        return f"{self.count} x {self.kind}, {self.dtype.name}"

    def options_for(self, images: tuple[int, ...], backbone: str) -> dict[str, Any]:
        """What a step on `images` [B, H, W, 3] adds to `compiler_options`.

        Each operation of a large ResNet step keeps all cores busy, so it can be ordered for memory.
        In that order an EfficientNet takes more of it, and longer.
        """
        is_large = (
            self.is_cpu and is_resnet(backbone) and math.prod(images[:3]) > _LARGE_STEP_PIXELS
        )
        return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if is_large else {}

    def require_even_shares(self, batch_size: int, parts: int = 1) -> None:
        if batch_size % (shares := self.count * parts):
            lower = batch_size // shares * shares
            fits = " or ".join(str(size) for size in (lower, lower + shares) if size)
            each = f", in train.accumulate={parts} parts each" if parts > 1 else ""
            raise UserError(
                f"train.batch_size={batch_size} does not divide among {self.count} devices{each}. "
                f"Set it to {fits}."
            )

    def shard(self, batch: Tree) -> Tree:
        return jax.device_put(batch, self.sharded)

    def replicate(self, tree: Tree) -> Tree:
        return jax.device_put(tree, self.replicated)

    @contextmanager
    def reusing_memory(self) -> Iterator[None]:
        """On the CPU, keeps a step's scratch memory for the next step.

        glibc returns large blocks to the kernel, and faulting them in again costs as much as
        the step itself.
        """
        if not (self.is_cpu and _GLIBC):
            yield
            return
        release_memory()
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)
        try:
            yield
        finally:
            for parameter, value in _USUAL_MALLOC.items():
                _GLIBC.mallopt(parameter, value)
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


def _configure_jax() -> None:
    # Runs CPU programs on the calling thread: glibc keeps large blocks for the main one alone.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # LLVM would unroll a loop over 16 or 24 channels, and then not vectorise it. XLA takes this
    # option from the environment alone, which may also name a file of flags.
    flags = os.environ.get("XLA_FLAGS", "")
    if _BACKEND_OPTIONS not in flags and not os.path.isfile(flags):
        os.environ["XLA_FLAGS"] = f"{_BACKEND_OPTIONS}=xla_cpu_disable_loop_unrolling {flags}"
    use_compile_cache()
