"""The device's fastest matrix product and memory traffic, from which the floors follow."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.worker import timed
from mrfpn_jax.devices import Devices

_TRIES = 100


def main() -> None:
    devices = Devices(sys.argv[1])

    def best_seconds(function: Callable[..., Any], x: jax.Array) -> float:
        compiled = jax.jit(function, compiler_options=devices.compiler_options)
        with devices.reusing_memory():
            return min(timed(lambda: compiled(x).block_until_ready()) for _ in range(_TRIES))

    side, length, name = 8192, 2**30, devices.kind
    if devices.is_cpu:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cores = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
        side, length, name = 2048, 2**26, f"{len(cores)} cores of {cores[0]}" if cores else name
    matrix, vector = (
        jax.random.normal(jax.random.key(0), (side, side), devices.dtype),
        jnp.ones(length, jnp.float32),
    )
    peaks = {
        "hardware": name,
        "flops": 2 * side**3 / best_seconds(lambda x: x @ x, matrix),
        "bytes": 2 * vector.nbytes / best_seconds(lambda x: x + 1, vector),
    }
    print(json.dumps(peaks))


if __name__ == "__main__":
    main()
