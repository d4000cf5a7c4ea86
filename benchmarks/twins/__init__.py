"""The workloads in JAX: one jitted function a step, with its state donated.

Each twin starts from the weights of the PyTorch model, under the same names.
"""

import jax
import jax.numpy as jnp
from torch import Tensor

Arrays = dict[str, jax.Array]


def arrays_of(tensors: dict[str, Tensor]) -> Arrays:
    return {name: jnp.array(tensor.detach().numpy()) for name, tensor in tensors.items()}


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    logits = logits.astype(jnp.float32)
    chosen = jnp.where(jnp.arange(logits.shape[-1]) == labels[..., None], logits, 0).sum(-1)
    return (jax.nn.logsumexp(logits, axis=-1) - chosen).mean()
