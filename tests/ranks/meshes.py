"""JAX functions on a mesh of four ranks. JAX's own devices on the CPU give the right values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.distributed as dist
from jax import P, lax
from jax.experimental import pallas as pl

jax.config.update("jax_num_cpu_devices", 4)
dist.init_process_group("tpu_dist")
MESH = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
INPUTS, OUTPUTS = (P("a", "b"), P("b")), (P("a"), P(("b", "a")))
ARRAYS = [np.random.default_rng(seed).normal(size=(8, 8)).astype("float32") for seed in range(2)]


def share(array, spec):
    placed = jax.device_put(array, jax.NamedSharding(MESH, spec))
    [own] = [each for each in placed.addressable_shards if each.device.id == dist.get_rank()]
    return torch.tensor(np.array(own.data))


def exchanging(x, w):
    y = jnp.tanh(lax.psum(x @ w, "b")) + lax.axis_index("a")
    z = lax.ppermute(lax.all_gather(y, "a", tiled=True), "b", [(0, 1)])
    z = lax.psum_scatter(jax.nn.softmax(z), "a", tiled=True)
    z, _ = lax.scan(lambda total, row: (total + row, None), z, z)
    return y, lax.all_to_all(z, ("b", "a"), 0, 1, tiled=True)


def with_collectives(x: jax.Array, w: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.jit(jax.shard_map(exchanging, mesh=MESH, in_specs=INPUTS, out_specs=OUTPUTS))(x, w)


def with_no_shard_map(x: jax.Array, w: jax.Array) -> tuple[jax.Array, jax.Array]:
    return x @ w + np.arange(8, dtype="float32"), x.T - w.mean()


for function, outputs in [(with_collectives, None), (with_no_shard_map, OUTPUTS)]:
    specs = {"input_partition_specs": INPUTS, "output_partition_specs": outputs}
    op = torch.tpu.pallas.jax_op(f"mesh::{function.__name__}", function, mesh=MESH, **specs)
    expected, pull_back = jax.vjp(function, *ARRAYS)
    theirs = [*map(share, (*expected, *pull_back(expected)), OUTPUTS + INPUTS)]
    for call in (op, torch.compile(op, fullgraph=True)):
        inputs = [x.to("tpu").requires_grad_() for x in map(share, ARRAYS, INPUTS)]
        results = call(*inputs)
        ours = [*results, *torch.autograd.grad(results, inputs, [x.detach() for x in results])]
        torch.testing.assert_close(ours, theirs, check_device=False, rtol=1e-4, atol=1e-4)

ABSTRACT = {
    "mesh": jax.sharding.AbstractMesh((4,), ("a",)),
    "input_partition_specs": [P("a"), None],
}
mapped = {"mesh": ABSTRACT["mesh"], "in_specs": P("a"), "out_specs": P("a"), "check_vma": False}


@torch.tpu.pallas.jax_op("mesh::kernel", **ABSTRACT)
def with_a_kernel(x: jax.Array, factor: int) -> jax.Array:
    def scale(x, result):
        result[...] = factor * x[...]

    def each(x):
        return pl.pallas_call(scale, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    return jax.shard_map(each, **mapped)(x)


@torch.tpu.pallas.jax_op("mesh::looping", **ABSTRACT)
def looping(x: jax.Array, trips: int) -> jax.Array:
    def each(x):
        return lax.fori_loop(0, trips, lambda _, x: lax.psum(x, "a"), x)

    return jax.shard_map(each, **mapped)(x)


x = torch.full((8, 128), float(dist.get_rank())).to("tpu")
with torch.tpu.capture_programs() as programs:
    assert with_a_kernel(x, 3).cpu().eq(3 * dist.get_rank()).all()
assert [(p.devices, "@tpu_custom_call" in p.stablehlo) for p in programs] == [(None, True)]
with pytest.raises(NotImplementedError, match="collective within scan"):
    looping(x, 2)
dist.destroy_process_group()
print("passed")
