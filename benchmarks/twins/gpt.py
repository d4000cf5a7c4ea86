"""The GPT's training step, with AdamW.

The arithmetic is the model's, up to the order of rounding. Its GELU is the exact one, since the
form with erf is as fast as the approximation by tanh. Activations stay flat, with a row for each
token, so that each layer's product is a plain matmul.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.twins import Arrays, arrays_of, cross_entropy, normalised, zeros_like
from benchmarks.workloads import GPTTraining
from examples.gpt import Config

# The step's number, the parameters, and their first and second moments.
State = tuple[jax.Array, Arrays, Arrays, Arrays]


@jax.custom_vjp
def cpu_matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
    return x @ weight


def cpu_matmul_backward(saved: tuple, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    """XLA's CPU backend multiplies faster if the transposes are kept out of the products."""
    x, weight = (jax.lax.optimization_barrier(operand.T) for operand in saved)
    return gradient @ weight, x @ gradient


cpu_matmul.defvjp(lambda x, weight: (x @ weight, (x, weight)), cpu_matmul_backward)


@jax.custom_vjp
def softmax(scores: jax.Array) -> jax.Array:
    """Its gradient needs only its result, where autodiff's keeps the exponentials too."""
    return jax.nn.softmax(scores)


softmax.defvjp(
    lambda scores: (jax.nn.softmax(scores),) * 2,
    lambda p, gradient: (p * (gradient - (gradient * p).sum(-1, keepdims=True)),),
)


def attention(config: Config, qkv: jax.Array) -> jax.Array:
    query, key, value = (
        part.reshape(-1, config.length, config.heads, config.width // config.heads).swapaxes(1, 2)
        for part in jnp.split(qkv, 3, -1)
    )
    scores = jnp.matmul(query * query.shape[-1] ** -0.5, key.mT, preferred_element_type=jnp.float32)
    mask = np.where(np.tri(config.length), 0, -1e30).astype(np.float32)
    mixed = softmax(scores + mask).astype(value.dtype) @ value
    return mixed.swapaxes(1, 2).reshape(-1, config.width)


def loss_of(
    workload: GPTTraining, platform: str, parameters: Arrays, tokens: jax.Array
) -> jax.Array:
    config, matmul = workload.config, cpu_matmul if platform == "cpu" else jnp.matmul
    # As under autocast, the norms, the residual stream and the loss stay in float32.
    dtype = jnp.bfloat16 if workload.autocast else jnp.float32

    def linear(name: str, x: jax.Array) -> jax.Array:
        weight, bias = (parameters[f"{name}.{part}"].astype(dtype) for part in ("weight", "bias"))
        return matmul(x.astype(dtype), weight) + bias

    def norm(name: str, x: jax.Array) -> jax.Array:
        return normalised(x, parameters[f"{name}.weight"], parameters[f"{name}.bias"], 1, False)[0]

    x = parameters["tokens.weight"][tokens[:, :-1]] + parameters["positions.weight"]
    x = x.reshape(-1, config.width)
    for block in (f"blocks.{layer}" for layer in range(config.layers)):
        qkv = linear(f"{block}.qkv", norm(f"{block}.attention_norm", x))
        x += linear(f"{block}.attention_out", attention(config, qkv))
        hidden = linear(f"{block}.mlp.1", norm(f"{block}.mlp.0", x))
        x += linear(f"{block}.mlp.3", 0.5 * hidden * (1 + jax.lax.erf(hidden * 0.5**0.5)))
    logits = norm("norm", x).astype(dtype) @ parameters["tokens.weight"].astype(dtype).T
    return cross_entropy(logits, tokens[:, 1:].ravel())


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def step(
    workload: GPTTraining, platform: str, state: State, tokens: jax.Array
) -> tuple[State, jax.Array]:
    count, parameters, means, squares = state
    loss, gradients = jax.value_and_grad(loss_of, 2)(workload, platform, parameters, tokens)
    count += 1
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
    squares = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, squares, gradients)
    # The barrier has the powers taken once, and not again within each parameter's loop.
    size, correction = jax.lax.optimization_barrier(
        (workload.rate / (1 - 0.9**count), jax.lax.rsqrt(1 - 0.999**count))
    )

    def updated(parameter: jax.Array, mean: jax.Array, square: jax.Array) -> jax.Array:
        decayed = parameter * (1 - 0.01 * workload.rate)
        return decayed - size * mean / (jnp.sqrt(square) * correction + 1e-8)

    return (count, jax.tree.map(updated, parameters, means, squares), means, squares), loss


def initial_state(workload: GPTTraining) -> State:
    tensors = {
        name: tensor.t() if name.startswith("blocks") else tensor
        for name, tensor in workload.model().named_parameters()
    }
    count = jax.device_put(np.float32(0))
    return count, arrays_of(tensors), zeros_like(tensors), zeros_like(tensors)


def twin(workload: GPTTraining) -> Callable[[], np.ndarray]:
    state, tokens = initial_state(workload), workload.tokens().int().numpy()

    def run() -> np.ndarray:
        nonlocal state
        state, loss = jax.block_until_ready(step(workload, jax.default_backend(), state, tokens))
        return np.asarray(loss)

    return run


def stablehlo_for_tpu(workload: GPTTraining, precision: str) -> str:
    state, tokens = initial_state(workload), workload.tokens().int().numpy()
    with jax.default_matmul_precision(precision):
        return (
            step.trace(workload, "tpu", state, tokens).lower(lowering_platforms=("tpu",)).as_text()
        )
