"""Matmuls in few bits, and fake quantisation."""

import copy
import gc

import pytest
import quantised
import torch
import torch.nn.functional as F
from parity import assert_matches_cpu, assert_raises_as_cpu
from torch import nn

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def bytes_(*sizes):
    return torch.randint(-128, 128, sizes, dtype=torch.int8)


def text_of(function, *tensors):
    with torch.tpu.padding(torch.tpu.Padding.OFF), torch.tpu.capture_programs() as programs:
        _needed = function(*(tensor.to("tpu") for tensor in tensors))
    return "".join(program.stablehlo_for("v6e") for program in programs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "columns"), [(1, 200), (3, 70), (9, 130)])
def test_int8_weights_are_widened_within_the_matmul(dtype, rows, columns):
    x, weights = torch.randint(-8, 8, (rows, 48)).to(dtype), bytes_(columns, 48)
    # With such scales every sum is exact, in any order.
    scales = 2.0 ** -torch.randint(8, (columns,))
    assert_matches_cpu(torch._weight_int8pack_mm, x, weights, scales.to(dtype))
    assert_matches_cpu(lambda x, w: x @ w.t().to(dtype), x, weights)
    assert_matches_cpu(lambda x, w: x @ w.to(dtype), x, weights.t().contiguous())


@pytest.mark.usefixtures("unpadded")
def test_no_widened_copy_of_the_weights_is_made():
    x, weights = torch.ones(1, 2048).to("tpu"), bytes_(2048, 2048).to("tpu")
    torch.tpu.synchronize()
    torch.tpu.reset_peak_memory_stats()
    F.linear(x, weights.float()).cpu()
    assert torch.tpu.max_memory_allocated() - torch.tpu.memory_allocated() < weights.nbytes / 10


@pytest.mark.usefixtures("unpadded")
def test_a_tpu_gets_narrow_operands_and_a_wide_result():
    assert "(tensor<32x16xi8>, tensor<16x8xi8>) -> (tensor<32x8xi32>)" in text_of(
        lambda x, y: torch._int_mm(x, y.t()), bytes_(32, 16), bytes_(8, 16)
    )
    x, scale = torch.randn(16, 16), torch.ones(())
    assert "(tensor<16x16xf8E4M3FN>, tensor<16x16xf8E5M2>) -> (tensor<16x16xf32>)" in text_of(
        lambda x, y, s: torch._scaled_mm(x, y.t(), s, s), x.to(E4M3), x.to(E5M2), scale
    )


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16, None])
@pytest.mark.parametrize("scale_sizes", [((), ()), ((16, 1), (1, 48))])
def test_float8_with_a_scale_for_a_tensor_or_a_row(out_dtype, scale_sizes):
    x, y = torch.randint(-4, 4, (16, 32)).to(E4M3), torch.randint(-4, 4, (48, 32)).to(E5M2)
    scales = [2.0 ** torch.randint(-2, 1, sizes) for sizes in scale_sizes]
    recipe = F.ScalingType.RowWise if scale_sizes[0] else F.ScalingType.TensorWise

    def both(x, y, a, b, bias):
        bias = bias.to(out_dtype or torch.bfloat16)
        first = torch._scaled_mm(x, y.t(), a, b, bias, out_dtype=out_dtype)
        second = F.scaled_mm(x, y.t(), a, recipe, b, recipe, output_dtype=out_dtype)
        return first.float(), second.float()

    assert_matches_cpu(both, x, y, *scales, torch.randint(4, (48,)))


def test_float8_with_scales_for_blocks():
    x, y = torch.randn(128, 256).to(E4M3), torch.randn(256, 256).to(E4M3)
    by_row, by_square = torch.rand(128, 2), torch.rand(2, 2)
    spread = by_square.repeat_interleave(128, 0).repeat_interleave(128, 1)
    expected = (x.float() * by_row.repeat_interleave(128, 1)) @ (y.float() * spread)
    x, y, by_row, by_square = (t.to("tpu") for t in (x, y, by_row, by_square))
    kinds, padded = F.ScalingType, F.pad(by_square, (0, 0, 0, 2))
    for actual in (
        torch._scaled_mm(x, y, by_row, by_square, out_dtype=torch.float32),
        F.scaled_mm(
            *(x, y, by_row, kinds.BlockWise1x128, padded, kinds.BlockWise128x128),
            output_dtype=torch.float32,
        ),
    ):
        torch.testing.assert_close(actual.cpu(), expected)


@pytest.mark.parametrize(("x_rank", "y_rank"), [(2, 3), (3, 2), (2, 2), (3, 3)])
@pytest.mark.parametrize("scaled", ["rows", "groups", "tensors"])
def test_grouped_float8_scales_each_group_by_its_own(x_rank, y_rank, scaled):
    """Only CUDA has this op, so the CPU multiplies each group apart."""
    lengths = [16, 0, 32]
    sizes = [
        [length if (x_rank, y_rank) == ranks else 16 for ranks in [(2, 3), (2, 2), (3, 2)]]
        for length in lengths
    ]
    xs = [torch.randint(-2, 2, (m, k)).float() for m, k, _ in sizes]
    ys = [torch.randint(-2, 2, (k, n)).float() for _, k, n in sizes]
    a, b = (
        [2.0 ** torch.randint(-2, 2, [size[side] if scaled == "rows" else 1]) for size in sizes]
        for side in (0, 2)
    )
    if scaled == "tensors":
        a, b = a[:1] * 3, b[:1] * 3
    products = [p[:, None] * (x @ y) * q for x, y, p, q in zip(xs, ys, a, b, strict=True)]
    join = torch.stack if x_rank == y_rank else lambda parts: torch.cat(parts, x_rank - 2)
    x = (torch.stack(xs) if x_rank == 3 else torch.cat(xs, 3 - y_rank)).to(E4M3).tpu()
    y = (torch.stack(ys) if y_rank == 3 else torch.cat(ys, x_rank - 2)).to(E4M3).tpu()
    a, b = (torch.cat(s[: 1 if scaled == "tensors" else 3]).tpu() for s in (a, b))
    offs = None if x_rank == y_rank == 3 else torch.tensor(lengths).cumsum(0).int().tpu()
    recipe = F.ScalingType.RowWise if scaled == "rows" else F.ScalingType.TensorWise
    actual = F.scaled_grouped_mm(x, y, a, recipe, b, recipe, offs=offs)
    torch.testing.assert_close(actual.cpu(), join(products).bfloat16(), rtol=0, atol=0)
    if scaled == "rows":
        assert torch.equal(torch._scaled_grouped_mm(x, y, a, b, offs), actual)
        with pytest.raises(RuntimeError, match="an operand needs"):
            torch._scaled_grouped_mm(x, y, a[1:], b, offs)


def test_casts_to_and_from_an_exponent_alone():
    exponent = torch.float8_e8m0fnu
    upper_bits = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float()
    assert_matches_cpu(lambda x: x.to(exponent).view(torch.uint8), upper_bits)
    codes = torch.arange(256).byte().view(exponent)
    assert_matches_cpu(lambda x: (x.float(), x[1::2].clone().view(torch.uint8)), codes)


@pytest.mark.parametrize("rows", [1, 3])
def test_int4_weights_take_half_a_byte_and_give_the_cpus_product(rows):
    levels, x = torch.randint(16, (32, 256)), torch.randn(rows, 256)
    table = torch.rand(4, 32, 2) / 8
    on_cpu = torch.ops.aten._convert_weight_to_int4pack_for_cpu(levels.int(), 2)
    expected = torch.ops.aten._weight_int4pack_mm_for_cpu(x, on_cpu, 64, table)
    pairs = (levels[:, ::2] << 4 | levels[:, 1::2]).byte().to("tpu")
    packed = torch._convert_weight_to_int4pack(pairs, 8)
    assert (packed.shape, packed.nbytes) == ((4, 2, 32, 4), levels.numel() // 2)
    actual = torch._weight_int4pack_mm(x.to("tpu"), packed, 64, table.to("tpu"))
    torch.testing.assert_close(actual.cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_fake_quantisation_and_its_gradient(dtype):
    def forms(x, scales, zeros):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -8, 7),
            torch.fake_quantize_per_tensor_affine(x, scales[:1].float(), zeros[:1], -8, 7),
            torch.fake_quantize_per_channel_affine(x, scales.float(), zeros, 1, -8, 7),
        )

    x, zeros = torch.randn(50, 3).to(dtype), torch.tensor([1, -2, 0]).int()
    assert_matches_cpu(
        lambda x, steps, zeros: forms(x, steps / 16, zeros), x, zeros + 3, zeros, gradients=True
    )
    assert_raises_as_cpu(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 9, -8, 7), x)


def test_fake_quantisation_that_learns_its_levels():
    def forms(x, steps, zeros):
        scales = (steps.abs() + 1) / 8
        return (
            torch._fake_quantize_learnable_per_tensor_affine(x, scales[:1], zeros[:1], -8, 7, 0.5),
            torch._fake_quantize_learnable_per_channel_affine(x, scales, zeros, 1, -8, 7),
        )

    for zeros in ([1.4, -2.6, 30], [-2.6, 0.5, 0]):
        inputs = 2 * torch.randn(50, 3), torch.randn(3), torch.tensor(zeros)
        assert_matches_cpu(forms, *inputs, gradients=True)


@pytest.mark.parametrize("channels", [0, 4])
@pytest.mark.parametrize(("least", "symmetric"), [(0, False), (0, True), (-128, True)])
def test_the_fused_observer_follows_the_range_over_steps(channels, least, symmetric):
    def steps(batches):
        count, device = max(channels, 1), batches.device
        state = [torch.full([count], v, device=device) for v in (torch.inf, -torch.inf, 1.0)]
        state.append(torch.zeros(count, dtype=torch.int32, device=device))
        for x, flags in zip(batches, [(1, 0), (1, 1), (1, 1), (0, 1)], strict=True):
            flags = [torch.tensor([flag], device=device) for flag in flags]
            options = 0.1, least, least + 255, 0, channels > 0, symmetric
            yield torch.fused_moving_avg_obs_fake_quant(x, *flags, *state, *options)
            yield [part.clone() for part in state]

    batches = torch.randn(4, 4, 9)
    batches[:, 1], batches[:, 2], batches[:, 3] = batches[:, 1].abs(), 0, batches[:, 3] * 1e-4
    assert_matches_cpu(lambda x: list(steps(x)), batches, gradients=True)


@pytest.mark.parametrize("bits", [8, 4])
def test_the_examples_quantised_layers_follow_the_cpus(bits):
    model, x = nn.Sequential(nn.Linear(64, 96), nn.Linear(96, 7)), torch.randn(2, 3, 64)
    results = []
    for device in ("tpu", "cpu"):
        quantised.quantise(ours := copy.deepcopy(model), bits, device)
        results.append(ours(x.to(device)).cpu())
        assert ours[0].packed.nbytes == 64 * 96 * bits / 8
    torch.testing.assert_close(*results)
    assert 0 < (results[0] - model(x)).abs().max() < 2**-bits * 2


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["torchao", "int8", "int4"])
@pytest.mark.usefixtures("unpadded")
def test_smollm2_in_fewer_bits_takes_its_nominal_bytes_and_keeps_the_cpus_perplexity(recipe):
    from pydoc_data.topics import topics

    import transformers as hf
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    name, bits = "HuggingFaceTB/SmolLM2-135M-Instruct", 4 if recipe == "int4" else 8
    tokens = hf.AutoTokenizer.from_pretrained(name)(topics["for"], return_tensors="pt").input_ids

    def load(device):
        model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        if recipe == "torchao":
            quantize_(model, Int8WeightOnlyConfig())
        else:
            quantised.quantise(model, bits, device)
        return model.to(device)

    # An earlier test's model may still be waiting in a cycle.
    gc.collect()
    before = torch.tpu.memory_allocated()
    model = load("tpu")
    held = torch.tpu.memory_allocated()
    weights = 134_479_872
    # Groups of 32 have two float32 numbers beside their weights.
    tables = weights / 4 * (bits == 4)
    linear = held - before - model.get_input_embeddings().weight.nbytes - tables
    assert linear == pytest.approx(weights * bits / 8, rel=0.1)
    torch.tpu.reset_peak_memory_stats()
    model.generate(tokens[:, :8].tpu(), max_new_tokens=4)
    # The largest matrix within a layer would take this much if it were widened.
    assert torch.tpu.max_memory_allocated() - held < 1536 * 576 * 4
    with torch.no_grad():
        ours = model(tokens.tpu(), labels=tokens.tpu()).loss.exp().item()
        assert ours == pytest.approx(load("cpu")(tokens, labels=tokens).loss.exp().item(), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["float8", "aware", "int8 weights", "int8"])
def test_torchao_follows_the_cpu_with_no_fallback(recipe):
    from torchao import float8, quantization
    from torchao.quantization import qat

    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 32)), torch.randn(32, 64)
    levels = qat.IntxFakeQuantizeConfig
    configs = {
        "aware": qat.QATConfig(
            activation_config=levels(torch.int8, "per_token", is_symmetric=False),
            weight_config=levels(torch.int4, group_size=32),
        ),
        "int8 weights": quantization.Int8WeightOnlyConfig(),
        "int8": quantization.Int8DynamicActivationInt8WeightConfig(),
    }

    def losses(device):
        ours = copy.deepcopy(model).to(device)
        if recipe == "float8":
            float8.convert_to_float8_training(ours)
        else:
            quantization.quantize_(ours, configs[recipe])
        optimizer = torch.optim.SGD(ours.parameters(), lr=0.5)
        for _ in range(3):
            yield (loss := ours(x.to(device)).square().mean()).item()
            if not recipe.startswith("int8"):
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

    assert list(losses("tpu")) == pytest.approx(list(losses("cpu")), rel=1e-3)
