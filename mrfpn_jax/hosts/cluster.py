"""A job of several processes: its exchanges, over `jax.distributed`."""

import io
import itertools
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint import multihost

from mrfpn_jax.errors import UserError
from mrfpn_jax.hosts.group import Hosts
from mrfpn_jax.hosts.watchdog import Watchdog

# A host may be this many stalls behind in reading data, compiling or scoring.
_PATIENCE = 8
_SMALLEST_MESSAGE = 2**14
_MEETINGS = itertools.count()


class Cluster(Hosts):
    _batches_ahead = 1

    def __init__(self, stall_seconds: int) -> None:
        super().__init__()
        self.count, self.is_lead = jax.process_count(), jax.process_index() == 0
        counts = [len(jax.local_devices(n)) for n in range(self.count)]
        if len(set(counts)) > 1:
            raise UserError(f"Each host needs the same number of devices, but they have {counts}.")
        self._watchdog = Watchdog(stall_seconds)
        self._patience_ms = _PATIENCE * stall_seconds * 1000
        mesh = Mesh(jax.devices(), "all")
        self._ballots = [
            jax.make_array_from_process_local_data(
                NamedSharding(mesh, PartitionSpec("all")),
                np.full(jax.local_device_count(), choice, np.int32),
                (mesh.size,),
            )
            for choice in (0, 1)
        ]
        self._tally = jax.jit(jnp.sum, out_shardings=NamedSharding(mesh, PartitionSpec()))

    def gather(self, value: Any) -> list[Any]:
        message = np.frombuffer(msgspec.msgpack.encode(value, enc_hook=_encoded), np.uint8)
        with self._meeting():
            sizes = multihost_utils.process_allgather(np.int32(len(message)))
            # Each length is a program to compile.
            length = max(_SMALLEST_MESSAGE, 1 << int(sizes.max()).bit_length())
            rows = multihost_utils.process_allgather(np.pad(message, (0, length - len(message))))
        return [
            msgspec.msgpack.decode(row[:size].data, ext_hook=_decoded)
            for row, size in zip(rows, sizes, strict=True)
        ]

    def copy_from_lead(self, arrays: Any, like: Any) -> Any:
        if arrays is None:
            arrays = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like)
        leaves, structure = jax.tree.flatten(jax.device_get(arrays))
        # A broadcast is a sum with zeros, which would turn a float's -0 into 0.
        words = [leaf.ravel().view(np.uint32) for leaf in leaves]
        with self._meeting():
            joined = multihost_utils.broadcast_one_to_all(np.concatenate(words))
        parts = np.split(joined, np.cumsum([len(part) for part in words[:-1]]))
        return jax.tree.unflatten(
            structure,
            (
                part.view(leaf.dtype).reshape(leaf.shape)
                for part, leaf in zip(parts, leaves, strict=True)
            ),
        )

    def watching(self, task: str) -> AbstractContextManager[None]:
        return self._watchdog.watching(f"A host has stalled: no {task} has ended")

    def _vote(self, to_stop: bool) -> Any:
        self._watchdog.reset()
        return self._tally(self._ballots[to_stop])

    def _meeting(self) -> AbstractContextManager[None]:
        """A barrier can wait long and names who is missing, so it goes before a collective."""
        barrier = multihost.get_barrier_sync_fn()
        barrier(key=f"mrfpn_jax_{next(_MEETINGS)}", timeout_ms=self._patience_ms)
        return self.watching("exchange between the hosts")


def _encoded(array: np.ndarray) -> Any:
    if array.dtype == object or not array.ndim:
        return array.tolist()
    np.save(contents := io.BytesIO(), array)
    return msgspec.msgpack.Ext(0, contents.getvalue())


def _decoded(_code: int, contents: memoryview) -> np.ndarray:
    return np.load(io.BytesIO(contents))
