"""The forms that spare a TPU work give the values of the plain ones."""

import pytest
import torch
import torch.nn.functional as F
from parity import assert_matches_cpu, run_script


def masks(count, probability):
    return F.dropout(torch.ones(count, device="tpu"), probability).cpu().ne(0).double()


@pytest.mark.parametrize("probability", [1e-4, 0.1, 0.5])
def test_dropouts_masks_have_their_mean_and_no_pattern(probability):
    count = 1 << 20
    first, second = (masks(count, probability) - (1 - probability) for _ in range(2))
    deviation = (probability * (1 - probability)) ** 0.5
    assert first.mean().abs() < 5 * deviation / count**0.5
    if probability >= 0.1:
        # These are the correlations at every shift, within a mask and between two.
        spectra = [torch.fft.rfft(x) for x in (first, second)]
        within, between = (torch.fft.irfft(spectra[0] * each.conj()) for each in spectra)
        assert max(within[1:].abs().max(), between.abs().max()) < 6 * deviation**2 * count**0.5
        # A hash with too few rounds repeats itself at the positions that differ in some bits.
        for bits in (1, 3, 1 << 10, 1 << 17 | 1, 1 << 19):
            paired = first * first[torch.arange(count) ^ bits]
            assert paired.mean().abs() < 7 * deviation**2 / count**0.5


@pytest.mark.usefixtures("unpadded")
def test_dropout_is_a_fraction_of_the_instructions_of_a_draw():
    x, lengths = torch.ones(64, 64).to("tpu"), []
    for draw in (F.dropout, torch.rand_like):
        with torch.tpu.capture_programs() as programs:
            _needed = draw(x)
        lengths.append(programs[0].stablehlo.count("tensor<64x64xui32>) ->"))
    assert 0 < 4 * lengths[0] < lengths[1]


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"scale_grad_by_freq": True}])
@pytest.mark.parametrize("padding", [torch.tpu.Padding.OFF, torch.tpu.Padding.POISON])
def test_a_narrow_tables_gradient_is_summed_in_float32_with_no_wide_table(options, padding):
    indices = torch.tensor([0, 3, 999, 3, 7, 0, 3] * 30).view(6, 35)
    grad = torch.randn(6, 35, 4).bfloat16()
    grad[0, 4, 1] = torch.nan
    exact = torch.zeros(1000, 4, requires_grad=True)
    F.embedding(indices, exact, **options).backward(grad.float())
    table = torch.zeros(1000, 4, dtype=torch.bfloat16).to("tpu").requires_grad_()
    with torch.tpu.padding(padding), torch.tpu.capture_programs() as programs:
        F.embedding(indices.to("tpu"), table, **options).backward(grad.to("tpu"))
    torch.testing.assert_close(table.grad.cpu(), exact.grad.bfloat16(), equal_nan=True)
    assert not any("1000x4xf32" in program.stablehlo for program in programs)


def test_in_a_tpus_forms_grouped_matmuls_and_four_bit_weights_keep_their_values():
    result = run_script(
        """
        import torch

        ends = torch.tensor([5, 5, 30]).int()
        for dtype, tolerance in [(torch.float32, 1e-6), (torch.float16, 1e-3)]:
            inputs = [torch.randn(30, 16).to(dtype), torch.randn(3, 16, 8).to(dtype)]
            found = []
            for device, kind in [("tpu", dtype), ("cpu", torch.float32)]:
                x, y = (each.to(device, kind, copy=True).requires_grad_() for each in inputs)
                with torch.tpu.capture_programs() as programs:
                    product = torch._grouped_mm(x, y, ends.to(device))
                    product.backward(torch.ones_like(product))
                assert not any(program.check_for("v6e") for program in programs)
                found.append([each.detach().cpu().float() for each in (product, x.grad, y.grad)])
            for ours, theirs in zip(*found):
                assert (ours - theirs).norm() < tolerance * theirs.norm()

        levels, table, x = torch.randint(16, (16, 128)), torch.randn(2, 16, 2), torch.randn(3, 128)
        scales, zeros = table.repeat_interleave(64, 0).permute(2, 1, 0)
        pairs = (levels[:, ::2] * 16 + levels[:, 1::2]).byte()
        packed = torch._convert_weight_to_int4pack(pairs.tpu(), 8)
        product = torch._weight_int4pack_mm(x.tpu(), packed, 64, table.tpu()).cpu()
        expected = x @ ((levels - 8) * scales + zeros).T
        torch.testing.assert_close(product, expected, rtol=1e-4, atol=1e-4)
        """,
        TORCH_TPU_FORMS="tpu",
    )
    assert result.returncode == 0, result.stderr


def test_attention_with_many_heads_takes_smaller_tiles_and_keeps_its_values():
    inputs = torch.randn(3, 9, 8, 1030, 2)
    assert_matches_cpu(
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
        *inputs,
        gradients=True,
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.usefixtures("unpadded")
def test_the_scores_of_a_large_batch_are_never_held_at_once():
    with torch.tpu.capture_programs() as programs, torch.tpu.dry_run():
        x = torch.empty(32, 16, 1024, 64, dtype=torch.bfloat16, device="tpu")
        _needed = F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)
    assert programs[-1].compile_for("v6e:1x1").temporary_bytes < 1 << 29
