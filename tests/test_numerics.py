"""The precision of float32 products: which setting reaches which, and what it does to them."""

import re

import pytest
import torch
import torch.nn.functional as F
from parity import run_script
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

backends, tpu = torch.backends, torch.tpu

# The reference splits each operand into bfloat16 pieces, and sums the passes in float64.
SCRIPT = """
import torch, torch.nn.functional as F

def pieces(x):
    for _ in range(3):
        yield (part := x.bfloat16().float()).double()
        x = x - part

torch.manual_seed(0)
for product, x, y in [
    (torch.mm, torch.randn(8, 4), torch.randn(4, 8)),
    (F.conv1d, torch.randn(1, 2, 9), torch.randn(3, 2, 2)),
]:
    exact, a, b = product(x.double(), y.double()), list(pieces(x)), list(pieces(y))
    for level in torch.tpu.Precision:
        passes = [(i, j) for i in range(3) for j in range(3) if i + j <= level.value]
        with torch.tpu.precision(level):
            actual = product(x.tpu(), y.tpu()).cpu().double()
        expected = sum(product(a[i], b[j]) for i, j in passes)
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)
        print(len(passes), (actual - exact).abs().max().item() > 3e-6)
x = torch.randn(256, 256)
print(((x.tpu() @ x.tpu()).cpu() - x @ x).abs().max().item() < 1e-4)
print((torch.tensor([[torch.inf]]).tpu() @ torch.ones(1, 1).tpu()).item())
"""


def test_products_round_as_one_three_or_six_bfloat16_passes():
    result = run_script(SCRIPT, TORCH_TPU_NUMERICS=" TPU")
    assert result.stdout == "1 True\n3 True\n6 False\n" * 2 + "True\ninf\n", result.stderr


@pytest.fixture(autouse=True)
def pytorchs_settings():
    state = backends._get_fp32_precision_state()
    # PyTorch's test databases forbid changing these flags, once anything has imported them.
    with backends.__allow_nonbracketed_mutation():
        yield
    backends._set_fp32_precision_state(state)


def ones(*sizes, dtype=torch.float32):
    return torch.ones(sizes, dtype=dtype).to("tpu").requires_grad_()


def passes(function, *inputs, backward=True):
    """Return the passes that a TPU would give the products of a call and of its gradient."""
    with tpu.dry_run(), tpu.capture_programs() as programs:
        results = [function(*inputs)]
        if backward:
            results += torch.autograd.grad(results[0].sum(), inputs)
    names = re.findall(r"precision (\w+)>", "".join(program.stablehlo for program in programs))
    return {{"DEFAULT": 1, "HIGH": 3, "HIGHEST": 6}[name] for name in names}


def square(x):
    return x @ x


def convolved(x):
    return F.conv1d(x, x)


def recurrent(kind=nn.LSTM):
    layer = kind(2, 2).to("tpu")
    return lambda x: layer(x)[0]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("", (6, 3, 3)),
        ("torch.set_float32_matmul_precision('highest')", (6, 3, 3)),
        ("torch.set_float32_matmul_precision('high')", (3, 3, 3)),
        ("torch.set_float32_matmul_precision('medium')", (1, 3, 3)),
        ("torch.set_float32_matmul_precision('medium'); cuda.matmul.allow_tf32 = False", (6, 3, 3)),
        ("torch.set_float32_matmul_precision('medium'); cudnn.allow_tf32 = False", (1, 6, 6)),
        ("cuda.matmul.allow_tf32 = True", (3, 3, 3)),
        ("cuda.matmul.fp32_precision = 'tf32'", (3, 3, 3)),
        ("cudnn.conv.fp32_precision = 'ieee'", (6, 6, 3)),
        ("cudnn.rnn.fp32_precision = 'ieee'", (6, 3, 6)),
        ("cudnn.fp32_precision = 'ieee'", (6, 6, 6)),
        ("backends.fp32_precision = 'ieee'", (6, 6, 6)),
        ("backends.fp32_precision = 'tf32'", (3, 3, 3)),
        ("backends.fp32_precision = 'bf16'", (1, 1, 1)),
        ("backends.fp32_precision = 'bf16'; cuda.matmul.fp32_precision = 'ieee'", (6, 1, 1)),
        ("backends.mkldnn.matmul.fp32_precision = 'bf16'", (6, 3, 3)),
    ],
)
@pytest.mark.usefixtures("unpadded")
def test_each_of_pytorchs_spellings_reaches_its_products(setting, expected):
    exec(setting, globals() | {"cuda": backends.cuda, "cudnn": backends.cudnn})
    found = [passes(function, ones(2, 2, 2)) for function in (square, convolved, recurrent())]
    assert found == [{count} for count in expected]


@pytest.mark.usefixtures("unpadded")
def test_a_block_of_ours_outranks_pytorchs_settings_and_each_block_ends():
    x, functions = ones(2, 2, 2), (square, convolved, recurrent())
    with backends.cudnn.flags(allow_tf32=False):
        for level, count in zip(tpu.Precision, (1, 3, 6), strict=True):
            with tpu.precision(level):
                assert [passes(function, x) for function in functions] == [{count}] * 3
        assert passes(convolved, x) == {6}
    assert passes(convolved, x) == {3}


@pytest.mark.parametrize("padding", [tpu.Padding.OFF, tpu.Padding.FORCE])
@pytest.mark.usefixtures("unpadded")
def test_every_kind_of_matmul_keeps_float32_by_default(padding):
    ends = torch.tensor([2, 4]).int().to("tpu")
    for function in [
        lambda x: F.linear(x, x[0], x[0, 0]),
        lambda x: torch.einsum("abc,abd->cd", x, x),
        lambda x: x[0] @ x[0, 0],
        lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None]),
        lambda x: F.linear_cross_entropy(x[0], x[1], ends.repeat(2).long() - 1),
    ]:
        with tpu.padding(padding):
            assert passes(function, ones(4, 4, 4)) == {6}
    assert passes(square, ones(2, 2, dtype=torch.bfloat16)) == {1}


@pytest.mark.parametrize("padding", [tpu.Padding.OFF, tpu.Padding.FORCE])
@pytest.mark.usefixtures("unpadded")
def test_a_grouped_matmul_spells_out_its_passes(padding):
    """A TPU's kernel for groups heeds no precision, so each pass is a matmul of bfloat16 parts."""

    def count():
        ends, x = torch.tensor([2, 4]).int().to("tpu"), ones(4, 4, 4)
        with tpu.padding(padding), tpu.dry_run(), tpu.capture_programs() as programs:
            _results = torch.autograd.grad(torch._grouped_mm(x[0], x[:2], ends).sum(), x)
        return "".join(program.stablehlo for program in programs).count('"chlo.ragged_dot"')

    with tpu.precision(tpu.Precision.DEFAULT):
        matmuls = count()
    assert matmuls >= 2
    assert count() == 6 * matmuls


@pytest.mark.usefixtures("unpadded")
def test_matmuls_that_are_a_means_to_another_op_heed_no_setting():
    with tpu.precision(tpu.Precision.DEFAULT):
        assert passes(lambda x: F.affine_grid(x, (1, 1, 4, 4), False), ones(1, 2, 3)) == {6}
        assert passes(lambda x: torch.cdist(x, x), ones(30, 2), backward=False) == {6}
        # PyTorch turns TF32 off around this gradient.
        assert passes(torch.linalg.cholesky, ones(2, 2)) == {6}


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.usefixtures("unpadded")
def test_a_recurrent_layers_setting_reaches_its_own_matmuls_alone(kind):
    x, layer = ones(2, 2, 2), recurrent(kind)
    assert passes(layer, x) == {3}
    with torch.inference_mode():
        assert passes(layer, x, backward=False) == {3}
    outside = square(x)
    assert passes(lambda _: layer(outside), x) == {3, 6}
    # The gradient of the layer is the first to need what the checkpoint dropped.
    result = checkpoint(lambda x: layer(F.linear(x, x[0])), x, use_reentrant=False)
    with tpu.dry_run(), tpu.capture_programs() as programs:
        result.sum().backward()
    lines = [line for program in programs for line in program.stablehlo.splitlines()]
    ours = [line for line in lines if "dot_general" in line and "tensor<2x2x2xf32>, " in line]
    assert any("HIGHEST" in line for line in ours)


@pytest.mark.usefixtures("unpadded")
def test_a_compiled_graph_follows_each_change_of_either_setting():
    x, compiled = ones(2, 2, 2), torch.compile(lambda x: convolved(square(x)), fullgraph=True)
    assert passes(compiled, x) == {6, 3}
    with tpu.precision(tpu.Precision.HIGHEST):
        assert passes(compiled, x) == {6}
    with backends.cudnn.flags(allow_tf32=False):
        assert passes(compiled, x) == {6}
    torch.set_float32_matmul_precision("medium")
    assert passes(compiled, x) == {1, 3}


@pytest.mark.usefixtures("unpadded")
def test_a_captured_graph_keeps_the_settings_of_its_capture():
    x, graph = ones(2, 2, 2), tpu.TPUGraph()
    with tpu.graph(graph):
        _needed = torch.autograd.grad(convolved(square(x)).sum(), x)
    backends.fp32_precision = "bf16"
    assert passes(graph.replay, backward=False) == {6, 3}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.usefixtures("unpadded")
def test_flex_attention_follows_the_setting():
    for setting, count in [("highest", 6), ("medium", 1)]:
        torch.set_float32_matmul_precision(setting)
        assert passes(lambda x: flex_attention(x, x, x), ones(1, 1, 16, 16)) == {count}
