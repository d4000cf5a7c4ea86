"""The chain of small ops, as one program. A loop runs faster than the chain written out."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import Chain


def twin(workload: Chain) -> Callable[[], np.ndarray]:
    start, other = (jax.device_put(tensor.numpy()) for tensor in workload.operands())

    @jax.jit
    def chain(x: jax.Array, other: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(
            0, workload.links, lambda _, x: jnp.tanh((x + other) * 0.5).T - other, x
        )

    return lambda: np.asarray(chain(start, other))
