"""A training step of an LSTM, as one `scan`, with the input's matmul taken out of it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.science import LSTMTraining
from benchmarks.twins import Arrays, arrays_of


def loss_of(parameters: Arrays, x: jax.Array) -> jax.Array:
    def advance(state: tuple, gates: jax.Array) -> tuple[tuple, jax.Array]:
        hidden, cell = state
        taken, kept, candidate, shown = jnp.split(gates + hidden @ weight, 4, axis=1)
        cell = jax.nn.sigmoid(kept) * cell + jax.nn.sigmoid(taken) * jnp.tanh(candidate)
        hidden = jax.nn.sigmoid(shown) * jnp.tanh(cell)
        return (hidden, cell), hidden

    weight, zeros = parameters["weight_hh_l0"].T, jnp.zeros_like(x[0])
    gates = x @ parameters["weight_ih_l0"].T + parameters["bias_ih_l0"] + parameters["bias_hh_l0"]
    return jnp.square(jax.lax.scan(advance, (zeros, zeros), gates)[1]).mean()


def step(parameters: Arrays, rate: float, x: jax.Array) -> tuple[Arrays, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(parameters, x)
    return jax.tree.map(lambda p, g: p - rate * g, parameters, gradients), loss


def twin(workload: LSTMTraining) -> Callable[[], np.ndarray]:
    parameters = arrays_of(dict(workload.model().named_parameters()))
    x, jitted = jax.device_put(workload.batch().numpy()), jax.jit(step, donate_argnums=0)

    def run() -> np.ndarray:
        nonlocal parameters
        parameters, loss = jax.block_until_ready(jitted(parameters, workload.rate, x))
        return np.asarray(loss)

    return run
