"""A detector's variables: their shapes, and their first values."""

import jax
import jax.numpy as jnp

from mrfpn_jax.garbage import without_collection
from mrfpn_jax.models.detectors.base import Detector
from mrfpn_jax.structures import Tree

# No weight's shape depends on the image size.
_PROBE = jax.ShapeDtypeStruct((1, 128, 128, 3), jnp.float32)


@without_collection()
def variable_shapes(detector: Detector) -> Tree:
    return jax.eval_shape(detector.init, jax.random.key(0), _PROBE)


@without_collection()
def initial_variables(detector: Detector, seed: int, backbone: Tree | None = None) -> Tree:
    """Random "params" and fresh "batch_stats" on the host. `backbone` replaces its part."""

    def initialise(key: jax.Array) -> Tree:
        variables = detector.init(key, jnp.zeros(_PROBE.shape))
        # XLA drops the forward pass, and the drawing of whatever is left out here.
        for collection in backbone or ():
            del variables[collection]["backbone"]
        return variables

    # It runs once, so optimising it would cost more than it saves.
    compiled = jax.jit(initialise, compiler_options={"xla_backend_optimization_level": 0})
    variables = jax.device_get(compiled(jax.random.key(seed)))
    for collection, tree in (backbone or {}).items():
        variables[collection]["backbone"] = tree
    return variables
