from functools import partial

import jax
import jax.numpy as jnp
import numpy as np


def assert_same_values_and_gradients(ours, plain, *inputs, tolerance=1e-4):
    def both(function):
        y, backward = jax.vjp(function, *inputs)
        return y, backward(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    got, expected = (jax.tree.leaves(jax.jit(partial(both, f))()) for f in (ours, plain))
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)
