"""`torch.tpu.pallas.jax_op`. JAX itself, on the CPU, gives the right values."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pallas_on_tpu
from jax.experimental.pallas.ops.tpu import megablox
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from parity import run_python, run_script

from torchtpu import _exports, _functions

jax_op = torch.tpu.pallas.jax_op


def plain(x: jax.Array, y: jax.Array, power: int = 2) -> tuple[jax.Array, jax.Array]:
    return jnp.tanh(x @ y) ** power, jnp.argmax(x, 1)


def _double(x, doubled):
    doubled[...] = 2 * x[...]


@functools.partial(jax.custom_vjp, nondiff_argnums=[1])
def _doubled(x, interpret):
    rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
    cost = pl.CostEstimate(flops=10**12, transcendentals=0, bytes_accessed=0)
    call = pl.pallas_call(
        _double,
        x,
        grid=(2,),
        in_specs=[rows],
        out_specs=rows,
        interpret=interpret,
        cost_estimate=cost,
    )
    return call(x)


_doubled.defvjp(lambda x, mode: (_doubled(x, mode), ()), lambda mode, _, g: (_doubled(g, mode),))


def blocked(x: jax.Array, *, interpret: bool = False) -> jax.Array:
    return jnp.sin(_doubled(x, interpret))


def attention(q: jax.Array, k: jax.Array, v: jax.Array, *, interpret: bool = False) -> jax.Array:
    mask = splash.MultiHeadMask([splash.CausalMask((256, 256))] * 2)
    return splash.make_splash_mha(mask, head_shards=1, q_seq_shards=1, interpret=interpret)(q, k, v)


def grouped(x: jax.Array, y: jax.Array, sizes: jax.Array, *, interpret: bool = False) -> jax.Array:
    return megablox.gmm(x, y, sizes, interpret=interpret)


OPS = {f: jax_op(f"test::{f.__name__}", f) for f in (plain, blocked, attention, grouped)}


def random(*sizes):
    return torch.randn(sizes) / 4


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (plain, lambda: [random(4, 8), random(8, 3)]),
        (blocked, lambda: [random(16, 128)]),
        pytest.param(attention, lambda: list(random(3, 2, 256, 128)), marks=pytest.mark.slow),
        pytest.param(
            grouped,
            lambda: [random(256, 128), random(3, 128, 128), torch.tensor([100, 0, 156]).int()],
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.usefixtures("unpadded")
def test_values_and_gradients_are_jaxs_and_a_tpu_gets_the_kernel(function, make):
    tensors = make()
    inputs = [t.to("tpu").requires_grad_(t.is_floating_point()) for t in tensors]
    floats = [t for t in inputs if t.requires_grad]
    with torch.tpu.capture_programs() as programs:
        result = jax.tree.leaves(OPS[function](*inputs))[0]
        result.square().sum().backward()

    def first(*varied):
        options = {} if function is plain else {"interpret": True}
        fixed = [t.numpy() for t in tensors[len(varied) :]]
        return jax.tree.leaves(function(*varied, *fixed, **options))[0]

    expected, pull_back = jax.vjp(first, *(t.numpy() for t in tensors[: len(floats)]))
    theirs = [torch.tensor(np.array(each)) for each in (expected, *pull_back(2 * expected))]
    torch.testing.assert_close([result, *(t.grad for t in floats)], theirs, check_device=False)
    text = "".join(program.stablehlo_for("v6e") for program in programs)
    assert ("@tpu_custom_call" in text) == (function is not plain)
    # This raises for a program that a TPU would refuse.
    assert torch.tpu.estimate(programs, "v6e:1x1").launched_cycles > 0


@pytest.mark.usefixtures("unpadded")
def test_a_call_between_two_ops_is_one_launch_whose_cost_is_the_kernels_own():
    x = torch.ones(16, 128).to("tpu")
    with torch.tpu.capture_programs() as programs:
        y = OPS[blocked](x + 1) * 3
    torch.testing.assert_close(y.cpu(), torch.full((16, 128), 4.0).sin() * 3)
    assert torch.tpu.stats()["launches"] == 1
    if (cost := programs[0].compile_for("v6e:1x1")).estimator == "model":
        assert cost.cycles == pytest.approx(1e12 / (0.9 * 918e12) * 1.75e9, rel=0.01)


def test_each_size_and_each_fixed_argument_has_its_own_export():
    for rows, power in [(4, 2), (4, 3), (5, 3), (6, 3), (7, 3), (4, 2)]:
        x, y = random(rows, 8), random(8, 3)
        values, places = OPS[plain](x.to("tpu") + 0, y.to("tpu"), power)
        torch.testing.assert_close(values.cpu(), (x @ y).tanh() ** power)
        assert places.tolist() == x.argmax(1).tolist()


@jax_op("test::scaled")
def scaled(x: jax.Array, factor: torch.types.Number) -> jax.Array:
    return x * factor


@pytest.mark.usefixtures("unpadded")
def test_an_export_is_kept_apart_by_all_that_jax_is_told():
    x = torch.tensor([3]).int().to("tpu")
    assert [str(scaled(x, n).item()) for n in (0, 0.0, -0.0)] == ["0", "0.0", "-0.0"]
    y = torch.ones(2, 2).to("tpu")
    for level in ("default", "highest"):
        with jax.default_matmul_precision(level), torch.tpu.capture_programs() as programs:
            _needed = OPS[plain](y, y)
        assert ("HIGHEST" in programs[0].stablehlo) == (level == "highest")


def test_tensors_of_64_bits_keep_them_forward_and_backward():
    assert scaled(torch.tensor([2**40 + 1]).to("tpu"), 3).item() == 3 * (2**40 + 1)
    for dtype in (torch.float64, torch.complex128):
        x = torch.tensor([1 + 2**-40], dtype=dtype).to("tpu").requires_grad_()
        y = scaled(x, 1 / 3)
        y.backward(x.detach())
        for result in (y, x.grad):
            assert (result.dtype, result.item()) == (dtype, (1 + 2**-40) * (1 / 3))
    assert not jax.config.x64_enabled


def test_an_export_that_has_not_been_used_for_long_is_freed_and_made_again(monkeypatch):
    kept = functools.lru_cache(2)(_exports._Export)
    assert _exports._export_of.cache_info().maxsize is not None
    monkeypatch.setattr(_exports, "_export_of", kept)
    x, first = torch.ones(1).to("tpu"), next(_functions._numbers) + 1
    assert scaled(x, 1.0).item() == torch.ops.torchtpu.exported([x], first)[0].item()
    assert [scaled(x, factor).item() for factor in (2.0, 3.0, 1.0)] == [2, 3, 1]
    with pytest.raises(RuntimeError, match="no JAX function has the number"):
        torch.ops.torchtpu.exported([x], first)


@pytest.mark.slow
def test_a_compiled_call_keeps_64_bits_and_follows_a_number_that_changes():
    compiled, x = torch.compile(scaled, fullgraph=True), torch.tensor([2**40]).to("tpu")
    assert [compiled(x, n).item() for n in (2, 3, 4)] == [2**41, 3 * 2**40, 2**42]


@pytest.mark.slow
def test_a_graph_on_disk_is_not_used_with_other_kernels_or_another_gradient(tmp_path):
    script = """
        import os, torch, torch.nn.functional as F
        q = torch.ones(1, 1, 128, 128, device="tpu")
        with torch.tpu.capture_programs() as programs:
            total = torch.compile(lambda q: F.scaled_dot_product_attention(q, q, q))(q).sum().item()
        print(total, any("tpu_custom_call" in program.stablehlo for program in programs))

        @torch.library.custom_op("test::copied", mutates_args=())
        def copied(x: torch.Tensor) -> torch.Tensor:
            return x.clone()

        copied.register_fake(torch.empty_like)
        copied.register_autograd(lambda _, grad: grad * len(os.environ["TORCH_TPU_KERNELS"]))
        x = torch.ones(1, device="tpu", requires_grad=True)
        torch.compile(lambda x: copied(x))(x).backward()
        print(x.grad.item())
    """
    for kernels in ("pallas", "tuned", "portable"):
        result = run_script(script, TORCH_TPU_KERNELS=kernels, TORCH_TPU_CACHE_DIR=str(tmp_path))
        expected = f"16384.0 {kernels == 'pallas'}\n{len(kernels)}.0\n"
        assert result.stdout == expected, result.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("unpadded")
def test_it_is_a_part_of_a_compiled_graph_and_of_a_captured_one():
    def loss(x):
        return (OPS[blocked](x.cos()) * x).sum()

    x = random(16, 128).to("tpu").requires_grad_()
    expected = [value := loss(x), *torch.autograd.grad(value, x)]
    compiled = torch.compile(loss, fullgraph=True)
    torch.testing.assert_close([value := compiled(x), *torch.autograd.grad(value, x)], expected)
    torch.tpu.reset_stats()
    compiled(x).item()
    assert (torch.tpu.stats()["ops"], torch.tpu.stats()["launches"]) == (1, 1)
    graph = torch.tpu.TPUGraph()
    with torch.tpu.graph(graph), torch.no_grad():
        captured = loss(x)
    graph.replay()
    torch.testing.assert_close(captured, expected[0])


def test_lists_optional_tensors_and_a_users_own_gradient():
    @jax_op("test::summed", donate_argnums=(0,))
    def summed(terms: list[jax.Array], bias: jax.Array | None) -> list[jax.Array]:
        return [sum(terms) if bias is None else sum(terms) * bias]

    x, y = (torch.full((3,), value, device="tpu", requires_grad=True) for value in (1.0, 2.0))
    (summed([x, y], None)[0] + summed([x.detach(), x], y)[0]).sum().backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([3] * 3, [3] * 3)
    summed.register_autograd(lambda _, grads: ([7 * grads[0]], None))
    assert torch.autograd.grad(summed([x], None)[0].sum(), x)[0].tolist() == [7] * 3


def test_a_bad_call_raises_at_once_with_jaxs_message():
    @jax_op("test::branching")
    def branching(x: jax.Array) -> jax.Array:
        return x if x.sum() > 0 else -x

    x = torch.ones(4, 8).to("tpu")
    with pytest.raises(jax.errors.TracerBoolConversionError):
        branching(x)
    with pytest.raises(TypeError, match="contracting dimensions to have the same shape"):
        OPS[plain](x, x)
    with pytest.raises(RuntimeError, match="takes tensors on tpu, but got one on cpu"):
        OPS[plain](x, x.cpu().T)
    with pytest.raises(ValueError, match="namespace::name"):
        jax_op("plain", plain)


@pytest.mark.usefixtures("unpadded")
def test_a_kernel_that_only_an_interpreter_takes_is_warned_of_and_refused_for_a_tpu():
    @jax_op("test::ragged")
    def ragged(x: jax.Array) -> jax.Array:
        rows = pl.BlockSpec((3, 5), lambda i: (i, 0))
        return pl.pallas_call(_double, x, grid=(2,), in_specs=[rows], out_specs=rows)(x)

    with torch.tpu.capture_programs() as programs, pytest.warns(match="would not on a TPU"):
        assert ragged(torch.ones(6, 5).to("tpu")).sum().item() == 60
    assert "no handler" in programs[0].check_for("v6e")[0]


@pytest.mark.usefixtures("unpadded")
def test_a_kernel_that_asks_for_its_chip_is_exported_for_a_tpu():
    @jax_op("test::signs")
    def signs(x: jax.Array) -> jax.Array:
        def kernel(x, result):
            result[...] = jnp.sign(x[...]) * pallas_on_tpu.get_tpu_info().generation

        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    with torch.tpu.capture_programs() as programs:
        assert signs(-torch.ones(1024).to("tpu")).tolist() == [-6] * 1024
    assert "@tpu_custom_call" in programs[0].stablehlo


@pytest.mark.parametrize("function", [jnp.linalg.inv, jnp.linalg.cholesky, jnp.linalg.eigvalsh])
def test_a_call_of_lapack_is_refused_at_once_and_spoils_nothing(function):
    @jax_op(f"test::{function.__name__}")
    def refused(x: jax.Array) -> jax.Array:
        return function(x)

    x = torch.eye(4).to("tpu") * 2
    with pytest.raises(RuntimeError, match=r"cannot call lapack_.*use torch\.linalg"):
        refused(x)
    assert x.sum().item() == 8


@pytest.mark.usefixtures("unpadded")
def test_a_donated_argument_gives_its_memory_only_if_the_script_has_dropped_it():
    @jax_op("test::appended", donate_argnums=(2,))
    def appended(row: jax.Array, place: int, cache: jax.Array) -> jax.Array:
        return cache.at[place].set(row)

    row, cache = torch.ones(8).to("tpu"), torch.zeros(4, 8).to("tpu")
    for place, is_kept in enumerate([False, True]):
        kept = cache if is_kept else None
        with torch.tpu.capture_programs() as programs:
            cache = appended(row, place, cache)
        assert programs[0].compile_for("v6e:1x1").aliased_bytes == (0 if is_kept else 2048)
    assert (kept.sum(1).tolist(), cache.sum(1).tolist()) == ([8, 0, 0, 0], [8, 8, 0, 0])
    with pytest.raises(ValueError, match="donate_argnums has 3"):
        jax_op("test::nothing", blocked, donate_argnums=(3,))


@pytest.mark.slow
def test_a_program_is_the_same_wherever_its_script_lies_and_follows_the_planned_chip(tmp_path):
    script = """if True:
        import hashlib, jax, torch
        from jax.experimental import pallas as pl
        from jax.experimental.pallas.tpu import get_tpu_info

        def double(x, result):
            print("generation", get_tpu_info().generation)
            result[...] = 2 * x[...]

        @torch.tpu.pallas.jax_op("test::doubled")
        def doubled(x: jax.Array) -> jax.Array:
            return pl.pallas_call(double, x)(x)

        with torch.tpu.capture_programs() as programs:
            y = doubled(torch.ones(8, 128).to("tpu"))
        print(hashlib.sha256(programs[0].stablehlo.encode()).hexdigest())
    """
    first, second = tmp_path / "first.py", tmp_path / "second.py"
    first.write_text(script)
    second.write_text("\n\n" + script)
    assert run_python(first).stdout == run_python(second).stdout != ""
    planned = run_python("-m", "torchtpu", "plan", "--tpu", "v5e-1", first)
    assert set(re.findall(r"generation (\d)", planned.stdout + planned.stderr)) == {"5"}
