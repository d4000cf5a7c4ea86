"""The chain of small ops, as one program."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import Chain


def twin(workload: Chain) -> Callable[[], np.ndarray]:
    start, other = (jnp.array(tensor.numpy()) for tensor in workload.operands())

    @jax.jit
    def chain(x: jax.Array, other: jax.Array) -> jax.Array:
        for _ in range(workload.links):
            x = jnp.tanh((x + other) * 0.5).T - other
        return x

    return lambda: np.asarray(chain(start, other))
