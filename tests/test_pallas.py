"""`torch.tpu.pallas.jax_op`. JAX itself, on the CPU, gives the right values."""

import functools
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu import megablox
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from parity import run_script

from torchtpu import _exports, _functions

jax_op = torch.tpu.pallas.jax_op
WITH_TESTS = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))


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


@pytest.mark.slow
def test_jaxs_kernels_replace_ours_on_request_and_a_second_run_compiles_nothing(tmp_path):
    script = """
        import sys, torch, torch.nn.functional as F
        from parity import assert_matches_cpu
        assert "jax" not in sys.modules
        torch.manual_seed(0)
        q, k, v = torch.randn(1, 4, 128, 128), *torch.randn(2, 1, 2, 128, 128)
        rows, matrices = torch.randn(128, 128), torch.randn(3, 128, 128) / 8
        ends = torch.tensor([50, 50, 128]).int()
        attend = lambda *x: F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True)
        for function, inputs in [
            (attend, [q, k, v]), (torch._grouped_mm, [rows, matrices, ends]),
            (attend, [x[:, :, :100] for x in (q, k, v)]),
        ]:
            with torch.tpu.capture_programs() as programs:
                assert_matches_cpu(function, *inputs, gradients=True, atol=1e-4, rtol=1e-4)
            print(any("tpu_custom_call" in program.stablehlo for program in programs))
        assert "jax" not in sys.modules
        print(torch.tpu.stats()["compiles"] > 0)
    """
    settings = {"TORCH_TPU_KERNELS": "pallas", "TORCH_TPU_CACHE_DIR": str(tmp_path)}
    cold, warm = (run_script(script, PYTHONPATH=WITH_TESTS, **settings) for _ in range(2))
    assert cold.stdout.split() == ["True", "True", "False", "True"], cold.stderr
    assert warm.stdout.split() == ["True", "True", "False", "False"], warm.stderr


@pytest.mark.slow
def test_jaxs_kernels_serve_padded_programs_and_bfloat16():
    script = """
        import torch, torch.nn.functional as F
        from parity import assert_matches_cpu
        torch.manual_seed(0)
        grouped = lambda x, y, ends: torch._grouped_mm(x, y.mT, ends)

        def attention(length):
            return list(torch.randn(3, 1, 2, length, 64))

        def groups(length):
            ends = torch.tensor([50, 50, length]).int()
            return [torch.randn(length, 64), torch.randn(3, 32, 64) / 8, ends]

        for function, make in [(F.scaled_dot_product_attention, attention), (grouped, groups)]:
            # Tensors with gradients pass for weights, which are padded only after several sizes.
            for length in (200, 201, 202, 203, 204, 205, 206):
                with torch.tpu.padding(torch.tpu.Padding.POISON):
                    with torch.tpu.capture_programs() as programs:
                        options = {"gradients": True, "atol": 1e-4, "rtol": 1e-4}
                        assert_matches_cpu(function, *make(length), **options)
            served = [p.stablehlo for p in programs if "tpu_custom_call" in p.stablehlo]
            print(bool(served) and all("256x64xf32" in text for text in served))

        inputs = [x.bfloat16().to("tpu").requires_grad_() for x in attention(128)]
        exact = [x.detach().cpu().float().requires_grad_() for x in inputs]
        with torch.tpu.capture_programs() as programs:
            for each in (inputs, exact):
                F.scaled_dot_product_attention(*each, is_causal=True).square().sum().backward()
        errors = [(x.grad.cpu() - y.grad).norm() / y.grad.norm() for x, y in zip(inputs, exact)]
        print(max(errors).item() < 2**-6)
        print(any("tpu_custom_call" in p.stablehlo for p in programs))
    """
    result = run_script(script, PYTHONPATH=WITH_TESTS, TORCH_TPU_KERNELS="pallas")
    assert result.stdout.split() == ["True"] * 4, result.stderr


def test_jaxs_kernels_cannot_be_asked_for_without_jax():
    script = """
        import sys, torch
        sys.modules["jax"] = None
        torch.ones(1, device="tpu")
    """
    assert "with the extra [pallas]" in run_script(script, TORCH_TPU_KERNELS="pallas").stderr
