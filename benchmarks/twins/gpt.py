"""The GPT's training step, with AdamW."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.twins import Arrays, arrays_of, cross_entropy
from benchmarks.workloads import GPTTraining

# The step's number, the parameters, and their first and second moments.
State = tuple[jax.Array, Arrays, Arrays, Arrays]


def loss_of(workload: GPTTraining, parameters: Arrays, tokens: jax.Array) -> jax.Array:
    config = workload.config
    # As under autocast, the norms, the residual stream and the loss stay in float32.
    dtype = jnp.bfloat16 if workload.autocast else jnp.float32

    def linear(name: str, x: jax.Array) -> jax.Array:
        weight, bias = (parameters[f"{name}.{part}"].astype(dtype) for part in ("weight", "bias"))
        return x.astype(dtype) @ weight + bias

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5)
        return x * parameters[f"{name}.weight"] + parameters[f"{name}.bias"]

    x = parameters["tokens.weight"][tokens[:, :-1]] + parameters["positions.weight"]
    for block in (f"blocks.{layer}" for layer in range(config.layers)):
        qkv = linear(f"{block}.qkv", norm(f"{block}.attention_norm", x))
        parts = (part.reshape(*x.shape[:2], config.heads, -1) for part in jnp.split(qkv, 3, -1))
        mixed = jax.nn.dot_product_attention(*parts, is_causal=True)
        x += linear(f"{block}.attention_out", mixed.reshape(x.shape))
        hidden = linear(f"{block}.mlp.1", norm(f"{block}.mlp.0", x))
        x += linear(f"{block}.mlp.3", jax.nn.gelu(hidden, approximate=False))
    logits = norm("norm", x).astype(dtype) @ parameters["tokens.weight"].astype(dtype).T
    return cross_entropy(logits, tokens[:, 1:])


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def step(workload: GPTTraining, state: State, tokens: jax.Array) -> tuple[State, jax.Array]:
    count, parameters, means, squares = state
    loss, gradients = jax.value_and_grad(loss_of, 1)(workload, parameters, tokens)
    count += 1
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
    squares = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, squares, gradients)

    def updated(parameter: jax.Array, mean: jax.Array, square: jax.Array) -> jax.Array:
        direction = mean / (1 - 0.9**count) / (jnp.sqrt(square / (1 - 0.999**count)) + 1e-8)
        return parameter - workload.rate * (direction + 0.01 * parameter)

    return (count, jax.tree.map(updated, parameters, means, squares), means, squares), loss


def initial_state(workload: GPTTraining) -> State:
    parameters = {
        name: array.T if name.startswith("blocks") else array
        for name, array in arrays_of(dict(workload.model().named_parameters())).items()
    }
    zeros = functools.partial(jax.tree.map, jnp.zeros_like, parameters)
    return jnp.zeros(()), parameters, zeros(), zeros()


def twin(workload: GPTTraining) -> Callable[[], np.ndarray]:
    state, tokens = initial_state(workload), workload.tokens().int().numpy()

    def run() -> np.ndarray:
        nonlocal state
        state, loss = jax.block_until_ready(step(workload, state, tokens))
        return np.asarray(loss)

    return run


def stablehlo_for_tpu(workload: GPTTraining) -> str:
    traced = step.trace(workload, initial_state(workload), workload.tokens().int().numpy())
    return traced.lower(lowering_platforms=("tpu",)).as_text()
