"""What PyTorch expects of every device, beyond the values of its ops."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from parity import assert_matches_cpu, assert_raises_as_cpu, run_script
from torch.testing._internal.common_utils import DeterministicGuard, set_warn_always_context

SEQUENCES = {
    "arange": lambda out: torch.arange(1, 5, out=out),
    "range": lambda out: torch.range(1, 4, out=out),
    "linspace": lambda out: torch.linspace(1, 4, 4, out=out),
    "logspace": lambda out: torch.logspace(0, 3, 4, base=2, out=out),
}


@pytest.mark.filterwarnings("ignore:torch.range")
@pytest.mark.parametrize("fill", SEQUENCES.values(), ids=SEQUENCES)
def test_a_sequence_fills_an_out_of_another_shape_where_it_lies(fill):
    assert_matches_cpu(lambda whole: fill(whole[:, 1:]), torch.zeros(2, 3))
    assert_matches_cpu(lambda whole: fill(whole.t()), torch.zeros(2, 2))


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.cfloat, torch.int8, torch.bool, torch.uint64]
)
def test_deterministic_mode_fills_memory_that_nothing_has_written(dtype):
    def made(x):
        grown = x.clone()[1:].resize_(4)
        return x.new_empty(3), torch.empty_like(x), x.new_empty_strided([2, 2], [1, 3]), grown

    with DeterministicGuard(True):
        assert_matches_cpu(made, torch.ones(2, dtype=dtype))


@pytest.mark.usefixtures("unpadded")
def test_the_fill_can_be_turned_off_and_is_not_computed_if_it_is_overwritten():
    def arrays_made():
        with torch.tpu.capture_programs() as programs:
            total = torch.zeros(3, device="tpu") + torch.ones(3).to("tpu")
            assert total.clone().tolist() == [1, 1, 1]
        return [program.stablehlo.count("broadcast_in_dim") for program in programs]

    with DeterministicGuard(True):
        assert arrays_made() == [1]
    with DeterministicGuard(True, fill_uninitialized_memory=False):
        assert not torch.empty(3, device="tpu").isnan().any()


def test_deterministic_mode_refuses_what_it_does_on_the_cpu():
    x, places = torch.ones(1, 2), torch.zeros(1, 2).long()
    for call in (lambda x, i: x.put(i, x), lambda x, i: F.max_unpool1d(x, i, 2)):
        assert_matches_cpu(call, x, places + torch.arange(2))
        with DeterministicGuard(True):
            assert_raises_as_cpu(call, x, places)


def test_a_lazy_clone_has_the_layout_of_its_source_and_shares_nothing():
    def clones(x):
        view = x.t()[1:].conj()
        first, second = view._lazy_clone(), view._lazy_clone()
        x.add_(1)
        second.mul_(2)
        return first.resolve_conj(), second.resolve_conj(), first.stride(), first.storage_offset()

    assert_matches_cpu(clones, torch.randn(2, 3, dtype=torch.cfloat))
    assert_matches_cpu(lambda x: x._lazy_clone().square(), torch.randn(3), gradients=True)


@pytest.mark.parametrize(
    ("dtype", "draw"),
    [
        (torch.float32, lambda x: x.uniform_(-3e38, 3e38)),
        (torch.cfloat, lambda x: x.uniform_(-3e38, 3e38)),
        (torch.float64, lambda x: x.uniform_(-1e308, 1e308)),
        (torch.float16, lambda x: x.uniform_(-6e4, 6e4)),
        (torch.float32, lambda x: x.uniform_(0, torch.inf)),
        (torch.float16, lambda x: x.random_(0, 65510)),
        (torch.float16, lambda x: x.random_(-70000, 0)),
        (torch.float16, lambda x: x.random_(-(2**63), None)),
        (torch.bfloat16, lambda x: x.random_(996, 1000)),
        (torch.bfloat16, lambda x: x.random_(256, None)),
        (torch.int8, lambda x: x.random_(0, 129)),
        (torch.bool, lambda x: x.random_(0, 3)),
    ],
)
def test_a_range_that_does_not_fit_the_dtype_is_refused(dtype, draw):
    assert_raises_as_cpu(draw, torch.ones(3, dtype=dtype))


@pytest.mark.filterwarnings("ignore:.*out of bounds")
def test_drawn_integers_do_not_round_up_to_their_bound():
    drawn = torch.empty(500, dtype=torch.bfloat16, device="tpu").random_(980, 1000).cpu()
    assert drawn.unique().tolist() == [980, 984, 988, 992, 996]


@pytest.mark.parametrize("op", [torch.neg, torch.floor, F.gelu])
def test_an_op_that_does_not_cast_to_its_out_refuses_another_dtype(op):
    assert_raises_as_cpu(lambda x: op(x, out=x.double()), torch.ones(2))


def test_a_number_that_overflows_is_refused_for_a_list_too():
    assert_raises_as_cpu(lambda x: x.lerp(x, 1e39), torch.ones(2))
    assert_raises_as_cpu(lambda x: torch._foreach_lerp([x, x], [x, x], [0.5, 1e39]), torch.ones(2))
    assert_raises_as_cpu(lambda x: torch._foreach_maximum_([x], 1e5), torch.ones(2).half())


WARNED = {
    "complex to real": lambda x: x.cfloat().float(),
    "complex into real": lambda x: x.copy_(x.cfloat()),
    "complex lists into real": lambda x: torch._foreach_copy_([x], [x.cfloat()]),
    "real sum of complex": lambda x: x.cfloat().sum(dtype=torch.float32),
    "one sample": lambda x: x[:1].var(0),
    "large correction": lambda x: torch.std_mean(x, correction=4),
    "bytes as a mask": lambda x: x[x.byte()],
    "write at bytes": lambda x: x.index_put_([x.byte()], x.new_ones(4)),
    "scatter that reduces": lambda x: x.scatter(0, x.long(), x, reduce="add"),
    "triangular_solve": lambda x: torch.triangular_solve(x, x),
    "inexact integers": lambda x: x.random_(0, 2**30),
    "resized out": lambda x: torch.add(x, x, out=x.new_ones(3)),
    "resized range": lambda x: torch.arange(5, out=x),
}
QUIET = {
    "two samples": lambda x: x.var(0),
    "exact integers": lambda x: x.random_(0, 2**24),
    "resized identity": lambda x: torch.eye(3, out=x),
    "resized permutation": lambda x: torch.randperm(5, out=x),
    "reshaped range": lambda x: torch.arange(4, out=x),
    "resized linspace": lambda x: torch.linspace(0, 1, 5, out=x),
}


@pytest.mark.parametrize("name", WARNED | QUIET)
def test_each_call_warns_as_on_the_cpu(name):
    def warned(device):
        with warnings.catch_warnings(record=True) as caught, set_warn_always_context(True):
            warnings.simplefilter("always")
            (WARNED | QUIET)[name](torch.ones(2, 2, device=device))
        return {str(warning.message).partition(" (Triggered")[0] for warning in caught}

    expected = warned("cpu")
    assert bool(expected) == (name in WARNED)
    assert [warned("tpu"), warned("tpu")] == [expected, expected]


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, dim, index: x.index_select(dim, index),
        lambda x, dim, index: x.index_add(dim, index, x),
        lambda x, dim, index: x.index_add(dim, index, x, alpha=2),
    ],
)
def test_an_index_out_of_range_raises_the_type_of_the_cpu(use, dim):
    assert_raises_as_cpu(
        lambda x, index: use(x, dim, index).cpu(), torch.ones(2, 2, 2), torch.tensor([0, 2])
    )


@pytest.mark.parametrize(
    ("order", "op"),
    [
        ((1, 2, 3, 0), lambda x: F.max_pool3d(x, 2, return_indices=True)[0]),
        ((1, 2, 3, 0), lambda x: F.max_pool3d(x, 2, return_indices=True)[1]),
        ((0, 2, 3, 1), lambda x: F.pad(x, [1] * 6, "reflect")),
    ],
)
def test_a_volume_with_no_batch_gets_the_strides_of_the_cpu(order, op):
    volume = torch.empty_permuted([4] * 4, order).normal_()
    assert_matches_cpu(lambda x: (op(x), op(x).stride()), volume)


def nested(*parts):
    return torch.nested.as_nested_tensor(list(parts))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    ("shapes", "size"),
    [
        ([(2, 2), (2, 2)], (2, 2, 3)),
        ([(2, 2), (2, 2)], (2, 4, 2)),
        ([(1, 2), (3, 2)], None),
        ([(1, 3), (2, 1), (0, 2)], (3, 3, 3)),
        ([(1,), (3,)], None),
    ],
)
def test_a_nested_tensor_is_padded_to_the_size_that_is_asked(shapes, size):
    parts = [torch.randn(shape) for shape in shapes]
    assert_matches_cpu(lambda *parts: nested(*parts).to_padded_tensor(-0.5, size), *parts)
    assert_raises_as_cpu(lambda *parts: nested(*parts).to_padded_tensor(0, [1, 1, 1]), *parts)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_layer_takes_a_nested_batch_with_no_padding_in_it():
    layer = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()

    @torch.no_grad()
    def encoded(*parts):
        return layer.to(parts[0].device)(nested(*parts)).unbind()

    assert_matches_cpu(encoded, torch.randn(1, 4), torch.randn(3, 4))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_packing_for_the_cpu_is_refused():
    weight = torch.ones(4, 4, device="tpu")
    for pack, argument in [
        (torch.fbgemm_pack_gemm_matrix_fp16, weight),
        (torch.fbgemm_pack_quantized_matrix, weight.char()),
    ]:
        with pytest.raises(NotImplementedError, match="packed for the CPU"):
            pack(argument)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode(), pytest.raises(NotImplementedError, match="no nested tensor"):
            torch.fbgemm_pack_gemm_matrix_fp16(nested(weight.clone()))


def test_a_shape_may_be_a_tensor_on_the_device():
    shape = torch.tensor([3, 2])
    assert_matches_cpu(torch._reshape_from_tensor, torch.randn(6), shape, gradients=True)


FALLING_BACK = """
    import torch

    def views_of_sparse(device):
        for matrix in (torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()):
            matrix = matrix.to(device)
            values, turned = matrix.values(), matrix.detach()
            matrix.neg_()
            matrix.mul_(3)
            yield values.clone()
            values.add_(1)
            yield from (matrix.to_dense(), turned.to_dense())
        turned = matrix.t()
        turned.values().mul_(2)
        yield matrix.to_dense()

    def reshaped_sparse(device):
        matrix = torch.ones(2, 3).triu().to_sparse().to(device)
        yield matrix.t_().to_dense()
        out = torch.zeros(1).to_sparse().to(device)
        yield torch.neg(matrix, out=out).to_dense()

    def nested_leaves(device):
        parts = [torch.ones(n, 2, device=device, requires_grad=True) for n in (1, 3)]
        batch = torch.nested.as_nested_tensor(parts)
        yield from batch.cpu().unbind()
        padded = (batch * 3).to_padded_tensor(0)
        yield from torch.autograd.grad(padded.square().sum(), parts)

    def kernels_for_host_memory(device):
        x = torch.linspace(-1, 1, 8).to(device)
        yield torch.fbgemm_linear_quantize_weight(x.view(2, 4))[0]
        yield from torch.choose_qparams_optimized(x, 8, 4, 0.5, 4)
        yield torch._grid_sampler_2d_cpu_fallback(*[x.view(1, 2, 2, 2)] * 2, 0, 0, False)
        state = torch.zeros(2, 30, dtype=torch.long, device=device)
        yield torch._sobol_engine_initialize_state_(state, 2)
        yield torch._sobol_engine_draw(state[:, 0], 3, state, 2, 0, torch.float32)[0]

    for case in (views_of_sparse, reshaped_sparse, nested_leaves, kernels_for_host_memory):
        actual, expected = ([t.cpu() for t in case(device)] for device in ("tpu", "cpu"))
        torch.testing.assert_close(actual, expected, msg=lambda text: f"{case.__name__}: {text}")
"""


@pytest.mark.slow
def test_what_falls_back_keeps_its_aliases_and_its_process():
    result = run_script(FALLING_BACK)
    assert result.returncode == 0, result.stderr[-2000:]
