"""ResNet-18's training step, with SGD and momentum. Channels come last, as XLA prefers.

It departs from the model's arithmetic in two ways. A batch's variance is its mean square less the
square of its mean, which rounds worse. On the CPU, where a window of the max-pool has several equal
maxima, each gets the whole gradient.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.twins import (
    CONVOLUTION_PRECISION,
    Arrays,
    arrays_of,
    cross_entropy,
    normalised,
    zeros_like,
)
from benchmarks.workloads import ResNetTraining

# The parameters, their momenta, and the running statistics.
State = tuple[Arrays, Arrays, Arrays]

# These leave YNNPACK the matmuls and the sums, and take away the convolutions, at which it is slow.
CPU_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    )
}
# On the CPU, a convolution whose result has at most this many rows is faster as a matmul.
MOST_ROWS_FOR_MATMUL = 3


def is_on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    size, (_, rows, columns, _) = len(kernel), x.shape
    padding = [(size // 2, size // 2)] * 2
    if not is_on_cpu() or (size > 1 and rows // stride > MOST_ROWS_FOR_MATMUL):
        layout = "NHWC", "HWIO", "NHWC"
        precision = None if jax.default_backend() == "cpu" else CONVOLUTION_PRECISION
        return jax.lax.conv_general_dilated(
            x, kernel, [stride] * 2, padding, dimension_numbers=layout, precision=precision
        )
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    shifted = (
        x[:, down : down + rows : stride, right : right + columns : stride]
        for down, right in np.ndindex(size, size)
    )
    patches = jnp.concatenate(list(shifted), -1)
    product = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return product.reshape(*patches.shape[:3], -1)


def max_pool(x: jax.Array) -> jax.Array:
    margins = [(0, 0), (1, 1), (1, 1), (0, 0)]
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), margins)


def max_pool_forward(x: jax.Array) -> tuple[jax.Array, tuple]:
    maxima = max_pool(x)
    return maxima, (x, maxima)


def max_pool_backward(saved: tuple, gradient: jax.Array) -> tuple[jax.Array]:
    """Each pixel gathers from the windows that cover it, since the CPU is slow to scatter.

    An even row or column lies in one window, and an odd one in that window and the next.
    """
    (x, maxima), (batch, rows, columns, channels) = saved, gradient.shape
    pixels = x.reshape(batch, rows, 2, columns, 2, channels)
    maxima, gradient = (jnp.pad(a, [(0, 0), (0, 1), (0, 1), (0, 0)]) for a in (maxima, gradient))

    def gathered(row: int, column: int) -> jax.Array:
        windows = (
            np.s_[:, down : down + rows, right : right + columns]
            for down, right in np.ndindex(row + 1, column + 1)
        )
        return sum(
            jnp.where(pixels[:, :, row, :, column] == maxima[w], gradient[w], 0) for w in windows
        )

    even, odd = (jnp.stack([gathered(row, 0), gathered(row, 1)], 3) for row in (0, 1))
    return (jnp.stack([even, odd], 2).reshape(x.shape),)


cpu_max_pool = jax.custom_vjp(max_pool)
cpu_max_pool.defvjp(max_pool_forward, max_pool_backward)


def loss_of(
    parameters: Arrays, running: Arrays, images: jax.Array, labels: jax.Array
) -> tuple[jax.Array, Arrays]:
    running = dict(running)

    def layer(convolution: str, norm: str, x: jax.Array, stride: int) -> jax.Array:
        x = convolve(x, parameters[f"{convolution}.weight"], stride)
        weight, bias, count = (
            parameters[f"{norm}.weight"],
            parameters[f"{norm}.bias"],
            x[..., 0].size,
        )
        y, mean, variance = normalised(x.reshape(count, -1), weight, bias, 0, True)
        for name, value in [("mean", mean), ("var", variance * count / (count - 1))]:
            running[f"{norm}.running_{name}"] *= 0.9
            running[f"{norm}.running_{name}"] += 0.1 * value[0]
        return y.reshape(x.shape)

    # The rectifier and the pool commute, and in this order it has a quarter of the pixels.
    pool = cpu_max_pool if is_on_cpu() else max_pool
    x = jax.nn.relu(pool(layer("conv1", "bn1", images, 2)))
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        shortcut, stride = x, 1
        if f"{block}.downsample.0.weight" in parameters:
            shortcut, stride = layer(f"{block}.downsample.0", f"{block}.downsample.1", x, 2), 2
        x = jax.nn.relu(layer(f"{block}.conv1", f"{block}.bn1", x, stride))
        x = jax.nn.relu(layer(f"{block}.conv2", f"{block}.bn2", x, 1) + shortcut)
    logits = x.mean((1, 2)) @ parameters["fc.weight"].T + parameters["fc.bias"]
    return cross_entropy(logits, labels), running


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
    tensors = {
        name: tensor.permute(2, 3, 1, 0) if tensor.ndim == 4 else tensor
        for name, tensor in model.named_parameters()
    }
    running = arrays_of({name: t for name, t in model.named_buffers() if "running" in name})
    state = arrays_of(tensors), zeros_like(tensors), running
    jitted = jax.jit(step, donate_argnums=0, compiler_options=CPU_OPTIONS if is_on_cpu() else {})
    batch = images.permute(0, 2, 3, 1).contiguous().numpy(), labels.int().numpy()

    def run() -> np.ndarray:
        nonlocal state
        state, loss = jax.block_until_ready(jitted(state, workload.rate, *batch))
        return np.asarray(loss)

    return run
