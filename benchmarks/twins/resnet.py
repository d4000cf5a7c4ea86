"""ResNet-18's training step, with SGD and momentum. Channels come last, as XLA prefers."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.twins import Arrays, arrays_of, cross_entropy
from benchmarks.workloads import ResNetTraining

# The parameters, their momenta, and the running statistics.
State = tuple[Arrays, Arrays, Arrays]


def loss_of(
    parameters: Arrays, running: Arrays, images: jax.Array, labels: jax.Array
) -> tuple[jax.Array, Arrays]:
    running = dict(running)

    def layer(convolution: str, norm: str, x: jax.Array, stride: int) -> jax.Array:
        kernel = parameters[f"{convolution}.weight"]
        padding, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, [stride] * 2, padding, dimension_numbers=layout)
        mean, variance, count = x.mean((0, 1, 2)), x.var((0, 1, 2)), x[..., 0].size
        for name, value in [("mean", mean), ("var", variance * count / (count - 1))]:
            running[f"{norm}.running_{name}"] *= 0.9
            running[f"{norm}.running_{name}"] += 0.1 * value
        scale = jax.lax.rsqrt(variance + 1e-5) * parameters[f"{norm}.weight"]
        return (x - mean) * scale + parameters[f"{norm}.bias"]

    x = jax.nn.relu(layer("conv1", "bn1", images, 2))
    margins = [(0, 0), (1, 1), (1, 1), (0, 0)]
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), margins)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        shortcut, stride = x, 1
        if f"{block}.downsample.0.weight" in parameters:
            shortcut, stride = layer(f"{block}.downsample.0", f"{block}.downsample.1", x, 2), 2
        x = jax.nn.relu(layer(f"{block}.conv1", f"{block}.bn1", x, stride))
        x = jax.nn.relu(layer(f"{block}.conv2", f"{block}.bn2", x, 1) + shortcut)
    logits = x.mean((1, 2)) @ parameters["fc.weight"].T + parameters["fc.bias"]
    return cross_entropy(logits, labels), running


@functools.partial(jax.jit, donate_argnums=0)
def step(
    state: State, rate: float, images: jax.Array, labels: jax.Array
) -> tuple[State, jax.Array]:
    parameters, momenta, running = state
    differentiated = jax.value_and_grad(loss_of, has_aux=True)
    (loss, running), gradients = differentiated(parameters, running, images, labels)
    momenta = jax.tree.map(lambda m, g: 0.9 * m + g, momenta, gradients)
    return (jax.tree.map(lambda p, m: p - rate * m, parameters, momenta), momenta, running), loss


def twin(workload: ResNetTraining) -> Callable[[], np.ndarray]:
    model, (images, labels) = workload.model(), workload.batch()
    parameters = {
        name: array.transpose(2, 3, 1, 0) if array.ndim == 4 else array
        for name, array in arrays_of(dict(model.named_parameters())).items()
    }
    running = arrays_of({name: t for name, t in model.named_buffers() if "running" in name})
    state = parameters, jax.tree.map(jnp.zeros_like, parameters), running
    batch = images.permute(0, 2, 3, 1).contiguous().numpy(), labels.int().numpy()

    def run() -> np.ndarray:
        nonlocal state
        state, loss = jax.block_until_ready(step(state, workload.rate, *batch))
        return np.asarray(loss)

    return run
