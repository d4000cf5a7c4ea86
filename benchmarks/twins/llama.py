"""Greedy decoding of a Llama, one token a call, with a cache of fixed size.

The arithmetic is the model's. Projections that read the same vector are stacked into one matrix.
"""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import torch
from transformers import LlamaConfig, PreTrainedModel

from benchmarks.twins import Arrays, arrays_of
from benchmarks.workloads import Decoding

# The keys and the values of each layer, as [key heads, slots, width].
Cache = list[tuple[jax.Array, jax.Array]]


def decode(
    config: LlamaConfig, weights: Arrays, cache: Cache, token: jax.Array, position: jax.Array
) -> tuple[Cache, jax.Array, jax.Array]:
    width, heads = config.head_dim, config.num_key_value_heads
    angles = position * config.rope_parameters["rope_theta"] ** -(jnp.arange(0, width, 2) / width)
    ends = np.cumsum([config.num_attention_heads * width, heads * width])
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def rotated(x: jax.Array) -> jax.Array:
        first, second = jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def norm(name: str, x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt((x * x).mean() + config.rms_norm_eps) * weights[f"{name}.weight"]

    def project(name: str, x: jax.Array) -> jax.Array:
        return weights[f"{name}_proj.weight"] @ x

    x, updated = weights["embed_tokens.weight"][token], []
    for index, (keys, values) in enumerate(cache):
        layer = f"layers.{index}"
        h = norm(f"{layer}.input_layernorm", x)
        parts = jnp.split(project(f"{layer}.self_attn.qkv", h), ends)
        query, key, value = (part.reshape(heads, -1, width) for part in parts)
        keys = jax.lax.dynamic_update_slice_in_dim(keys, rotated(key), position, 1)
        values = jax.lax.dynamic_update_slice_in_dim(values, value, position, 1)
        updated.append((keys, values))
        scores = rotated(query) @ keys.mT * width**-0.5
        mixed = jax.nn.softmax(scores, where=jnp.arange(keys.shape[1]) <= position) @ values
        x += project(f"{layer}.self_attn.o", mixed.ravel())
        h = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = jnp.split(project(f"{layer}.mlp.gate_up", h), 2)
        x += project(f"{layer}.mlp.down", jax.nn.silu(gate) * up)
    return updated, (weights["embed_tokens.weight"] @ norm("norm", x)).argmax(), position + 1


def stacked_weights(model: PreTrainedModel) -> Arrays:
    tensors = dict(model.model.state_dict())
    stacks = [("self_attn", "qkv", "qkv"), ("mlp", "gate_up", ("gate", "up"))]
    for index in range(model.config.num_hidden_layers):
        for module, whole, parts in stacks:
            name = f"layers.{index}.{module}.{{}}_proj.weight".format
            tensors[name(whole)] = torch.cat([tensors.pop(name(part)) for part in parts])
    return arrays_of(tensors)


def twin(workload: Decoding) -> Callable[[], Callable[[], np.ndarray]]:
    model, rounds = workload.model(), itertools.count()
    config, weights = model.config, stacked_weights(model)
    step = jax.jit(functools.partial(decode, config), donate_argnums=1)
    shape = config.num_key_value_heads, workload.slots, config.head_dim

    def read_prompt() -> Callable[[], np.ndarray]:
        cache = [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(config.num_hidden_layers)]
        position = jnp.int32(0)
        *earlier, last = workload.prompt(next(rounds))[0].int().numpy()
        for token in earlier:
            cache, _, position = step(weights, cache, token, position)
        jax.block_until_ready(cache)

        def generate() -> np.ndarray:
            state, tokens = (cache, last, position), []
            for _ in range(workload.units):
                state = step(weights, *state)
                tokens.append(state[1])
            return np.array(jax.device_get(tokens))

        return generate

    return read_prompt
