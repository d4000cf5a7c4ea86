"""JAX's kernels for attention and experts: what a TPU gets, and their values when interpreted."""

import inspect
import os
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from parity import run_script

from conformance.loops import plugin

WITH_TESTS = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
INTERPRETING = """
import itertools, sys, warnings, torch, torch.nn.functional as F
from parity import assert_matches_cpu
from torch.nn.attention.varlen import AuxRequest, varlen_attn

torch.manual_seed(0)
warnings.filterwarnings("error", "one of JAX's kernels")

def check(function, *inputs, **tolerance):
    with torch.tpu.capture_programs() as programs:
        tolerance = tolerance or {"atol": 1e-4, "rtol": 1e-4}
        assert_matches_cpu(function, *inputs, gradients=True, **tolerance)
    served = [p.stablehlo for p in programs if "needed_flops" in p.stablehlo]
    assert sum(text.count("needed_flops") for text in served) >= 2
    return served

def causal(*inputs):
    return F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)

def packed(ends, window=(-1, -1)):
    def attend(q, k, v):
        if q.device.type == "tpu":
            offsets = torch.tensor([0, *ends]).int().tpu()
            sizes, wanted = (offsets, offsets, 1, 1), AuxRequest(lse=True)
            output, sums = varlen_attn(q, k, v, *sizes, window_size=window, return_aux=wanted)
            return output, sums.detach()
        outputs, sums = [], []
        for start, end in itertools.pairwise([0, *ends]):
            a, b, c = (x[start:end].transpose(0, 1) for x in (q, k, v))
            ahead = torch.arange(end - start) - torch.arange(end - start)[:, None]
            left, right = (side if side >= 0 else end for side in window)
            scores = a @ b.mT * a.size(2) ** -0.5
            scores = scores.masked_fill((ahead < -left) | (ahead > right), -torch.inf)
            outputs.append((scores.softmax(2) @ c).transpose(0, 1))
            sums.append(scores.logsumexp(2).detach())
        return torch.cat(outputs), torch.cat(sums, 1)
    return attend
"""


def interpreted(script, **environment):
    environment = {"TORCH_TPU_KERNELS": "pallas", "PYTHONPATH": WITH_TESTS, **environment}
    result = run_script(INTERPRETING + inspect.cleandoc(script), **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_splash_and_megablox_give_the_values_and_gradients_of_the_cpu():
    interpreted(
        """
        check(causal, torch.randn(2, 4, 300, 32), *torch.randn(2, 2, 2, 300, 32))
        ends = torch.tensor([50, 50, 200]).int()
        check(torch._grouped_mm, torch.randn(200, 64), torch.randn(3, 64, 32) / 8, ends)
        assert "jax" not in sys.modules
        """
    )


def test_splash_keeps_documents_apart_whatever_one_of_them_holds():
    interpreted(
        """
        attend, inputs = packed([100, 101, 300], (40, 0)), torch.randn(3, 300, 1, 16)
        check(attend, *inputs)

        def others(*inputs):
            # Only the first and the last document are compared.
            leaves = [x.detach().requires_grad_() for x in inputs]
            output = attend(*leaves)[0]
            results = [output, *torch.autograd.grad(output, leaves, torch.ones_like(output))]
            return [torch.cat([x[:100], x[101:]]) for x in results]

        for operand, value in itertools.product(range(3), [torch.nan, torch.inf, -torch.inf]):
            spoilt = inputs.clone()
            spoilt[operand, 100] = value
            for ours, theirs in zip(others(*spoilt.tpu()), others(*inputs)):
                torch.testing.assert_close(ours.cpu(), theirs, atol=1e-4, rtol=1e-4)
        """
    )


@pytest.mark.slow
def test_splash_takes_other_lengths_widths_and_windows():
    interpreted(
        """
        plain = F.scaled_dot_product_attention
        check(plain, torch.randn(1, 2, 5, 48), *torch.randn(2, 1, 2, 700, 48))
        check(causal, *torch.randn(2, 1, 1, 260, 24), torch.randn(1, 1, 260, 8))
        check(causal, torch.randn(1, 1, 600, 16), *torch.randn(2, 1, 1, 130, 16))
        check(packed([700, 700, 1500]), *torch.randn(3, 1500, 2, 16))
        check(packed([1300], (200, 100)), *torch.randn(3, 1300, 1, 16))
        # With this many tiles of keys, the query's gradient has a kernel of its own.
        [*_, text] = check(plain, torch.randn(1, 1, 128, 16), *torch.randn(2, 1, 1, 9300, 16))
        assert "splash_mha_dq" in text

        inputs = [x.bfloat16().tpu().requires_grad_() for x in torch.randn(3, 1, 2, 200, 64)]
        exact = [x.detach().cpu().float().requires_grad_() for x in inputs]
        for each in (inputs, exact):
            causal(*each).square().sum().backward()
        for ours, theirs in zip(inputs, exact):
            assert (ours.grad.cpu() - theirs.grad).norm() < 2**-6 * theirs.grad.norm()
        """
    )


@pytest.mark.slow
def test_the_kernels_serve_padded_programs_and_a_second_run_compiles_nothing(tmp_path):
    script = """
        grouped = lambda x, y, ends: torch._grouped_mm(x, y.mT, ends)

        def attention(length):
            return list(torch.randn(3, 1, 2, length, 64))

        def groups(length):
            ends = torch.tensor([50, 50, length]).int()
            return [torch.randn(length, 64), torch.randn(3, 32, 64) / 8, ends]

        for function, make in [(F.scaled_dot_product_attention, attention), (grouped, groups)]:
            # Tensors with gradients pass for weights, which are padded only after several sizes.
            for length in range(200, 207):
                with torch.tpu.padding(torch.tpu.Padding.POISON):
                    served = check(function, *make(length))
            assert not any(f"<{length}x" in text or f"x{length}x" in text for text in served)
        print(torch.tpu.stats()["compiles"] > 0)
    """
    runs = [interpreted(script, TORCH_TPU_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert runs == ["True\n", "False\n"]


def test_a_kernel_that_the_compiler_refuses_costs_one_warning_and_no_step(tmp_path):
    printed = interpreted(
        """
        from conformance.loops import plugin

        warnings.simplefilter("always")
        with warnings.catch_warnings(record=True) as seen:
            for length in (130, 140):
                inputs = torch.randn(3, 1, 1, length, 16)
                with torch.tpu.padding(torch.tpu.Padding.OFF):
                    on_device = [x.tpu() for x in inputs]
                    plugin.refuse("compiles", 0, 1)
                    loss = causal(*on_device).square().sum().cpu()
                torch.testing.assert_close(loss, causal(*inputs).square().sum())
                torch.tpu.synchronize()
        print(sum("kernels was refused" in str(each.message) for each in seen))
        """,
        TORCH_TPU_BACKEND=plugin.build_refusing(tmp_path),
        PYTHONPATH=os.pathsep.join([WITH_TESTS, str(Path(__file__).parent.parent)]),
    )
    assert printed == "1\n"


@pytest.mark.usefixtures("unpadded")
def test_by_default_a_tpu_gets_splash_for_long_attention_with_tiles_for_its_chip():
    with torch.tpu.capture_programs() as programs, torch.tpu.dry_run():
        q = torch.empty(1, 8, 8192, 128, dtype=torch.bfloat16, device="tpu", requires_grad=True)
        k = torch.empty(1, 2, 8192, 128, dtype=torch.bfloat16, device="tpu", requires_grad=True)
        F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True).sum().backward()
    for chip, tile in [("v6e", "1024"), ("v5e", "512")]:
        text = "".join(program.stablehlo_for(chip) for program in programs)
        assert set(re.findall(r"block_(?:q|kv)(?:_dkv)?\\+22: (\d+)", text)) == {tile}
        assert "stablehlo.while" not in text
        # The backward pass does not run the forward kernel again.
        assert len(re.findall(r'kernel_name = "splash_mha_fwd', text)) == 1
    assert not any(program.check_for("v6e") for program in programs)


def test_jaxs_kernels_cannot_be_asked_for_without_jax():
    script = """
        import sys, torch
        sys.modules["jax"] = None
        torch.ones(1, device="tpu")
    """
    assert "with the extra [pallas]" in run_script(script, TORCH_TPU_KERNELS="pallas").stderr
