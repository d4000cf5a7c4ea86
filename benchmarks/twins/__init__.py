"""The workloads in JAX: one jitted function a step, with its state donated.

Each twin starts from the weights of the PyTorch model, under the same names.
"""

import functools

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

Arrays = dict[str, jax.Array]

# These match PyTorch's defaults, which ours follow: float32 for matmuls, and TF32 for convolutions.
# The CPU has only the one way to multiply, so JAX is left at its default there.
MATMUL_PRECISION, CONVOLUTION_PRECISION = "highest", "high"
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", MATMUL_PRECISION)


def arrays_of(tensors: dict[str, Tensor]) -> Arrays:
    """Copy tensors to the device, so that nothing keeps PyTorch's model alive."""
    copies = {name: jax.device_put(t.detach().numpy().copy()) for name, t in tensors.items()}
    return jax.block_until_ready(copies)


def zeros_like(tensors: dict[str, Tensor]) -> Arrays:
    """jnp.zeros would compile a program for each shape, and so warm the compiler up untimed."""
    return arrays_of({name: torch.zeros_like(tensor) for name, tensor in tensors.items()})


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    logits = logits.astype(jnp.float32)
    chosen = jnp.where(jnp.arange(logits.shape[-1]) == labels[..., None], logits, 0).sum(-1)
    return (jax.nn.logsumexp(logits, axis=-1) - chosen).mean()


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def normalised(
    x: jax.Array, weight: jax.Array, bias: jax.Array, axis: int, in_one_pass: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Normalise a matrix along an axis, and then scale and shift each column.

    The mean and the variance are returned too, and have no gradient. The gradient is written out,
    since autodiff's takes more passes over the matrix.
    """
    return _normalised_forward(x, weight, bias, axis, in_one_pass)[0]


def _normalised_forward(
    x: jax.Array, weight: jax.Array, bias: jax.Array, axis: int, in_one_pass: bool
) -> tuple[tuple, tuple]:
    average = functools.partial(jnp.mean, axis=axis, keepdims=True)
    mean = average(x)
    variance = average(x * x) - mean * mean if in_one_pass else average(jnp.square(x - mean))
    scale = jax.lax.rsqrt(variance + 1e-5)
    return ((x - mean) * scale * weight + bias, mean, variance), (x, mean, scale, weight)


def _normalised_backward(axis: int, _: bool, saved: tuple, gradients: tuple) -> tuple:
    (x, mean, scale, weight), gradient = saved, gradients[0]
    unit = (x - mean) * scale
    of_weight, of_bias = (gradient * unit).sum(0), gradient.sum(0)
    if axis == 0:
        # Down a column the weight is constant, so the two sums above serve again.
        of_x = weight * (gradient - of_bias / len(x) - unit * (of_weight / len(x)))
    else:
        of_x = gradient * weight
        of_x -= of_x.mean(1, keepdims=True) + unit * (of_x * unit).mean(1, keepdims=True)
    return scale * of_x, of_weight, of_bias


normalised.defvjp(_normalised_forward, _normalised_backward)
