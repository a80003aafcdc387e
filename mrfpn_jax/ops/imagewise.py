"""Work on each image alone, which XLA would not split among devices by itself."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from mrfpn_jax.structures import Tree


def imagewise(function: Callable[..., Any], *batched: Tree, shared: tuple[Tree, ...] = ()) -> Any:
    """`function(*batched, *shared)`, with each device given its own images. No gradient.

    The devices' results are joined along their first axis. Left alone, XLA gathers the whole batch
    for a top-k or a grouped convolution, and every device repeats the work. `function` must
    not close over traced arrays.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size < 2 or not mesh.are_all_axes_auto or len(jax.tree.leaves(batched)[0]) % mesh.size:
        return function(*batched, *shared)
    split = PartitionSpec(mesh.axis_names)
    specs = (split,) * len(batched) + (PartitionSpec(),) * len(shared)
    return jax.shard_map(function, in_specs=specs, out_specs=split, check_vma=False)(
        *batched, *shared
    )
