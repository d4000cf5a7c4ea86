"""The programs that a TPU is sent: their forms, and their values on the CPU plugin."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from parity import run_script


def text_of(function):
    with torch.tpu.padding(torch.tpu.Padding.OFF), torch.tpu.capture_programs() as programs:
        _needed = function()
    assert [finding for program in programs for finding in program.check_for("v6e")] == []
    return "".join(program.stablehlo_for("v6e") for program in programs)


def on_tpu(*sizes):
    return torch.randn(sizes).to("tpu")


FORMS = {
    "bitcast from float64": "%1 = stablehlo.bitcast_convert %0 : (tensor<4xf64>) -> tensor<4xi64>",
    "64-bit integers": '%1 = "stablehlo.dot_general"(%0, %0) : (tensor<4xi64>, tensor<4xi64>) -> tensor<i64>',  # noqa: E501
    "double precision": "%1 = stablehlo.fft %0, type = FFT : (tensor<4xcomplex<f64>>) -> tensor<4xcomplex<f64>>",  # noqa: E501
    "logistic": "%1 = stablehlo.logistic %0 : tensor<4xf32>",
    "no handler": '%1 = "stablehlo.custom_call"(%0) {api_version = 4 : i32} : (tensor<4xf32>) -> tensor<4xf32>',  # noqa: E501
    "gather of single": """
        %2 = "stablehlo.gather"(%0, %1) {offset_dims = []} : (tensor<9xf32>, tensor<3x1xi32>) -> tensor<3xf32>
    """,  # noqa: E501
    "scatter of single": """
        %3 = "stablehlo.scatter"(%0, %1, %2) ({
          "stablehlo.return"(%a) : (tensor<f32>) -> ()
        }) {update_window_dims = []} : (tensor<9xf32>, tensor<3x1xi32>, tensor<3xf32>) -> tensor<9xf32>
    """,  # noqa: E501
    "complex numbers": """
        %1 = "stablehlo.all_reduce"(%0) ({
        }) : (tensor<4xcomplex<f32>>) -> tensor<4xcomplex<f32>>
    """,
    "constant starts": """
        %1 = stablehlo.constant dense<2> : tensor<i32>
        %2 = "stablehlo.dynamic_slice"(%0, %1) : (tensor<4xf32>, tensor<i32>) -> tensor<2xf32>
    """,
    "2001 arguments": f"func.func @main({', '.join(f'%{i}: tensor<f32>' for i in range(2001))}) {{",
}


@pytest.mark.parametrize("form", FORMS)
def test_the_checker_finds_each_form(form):
    (finding,) = torch.tpu.Program(FORMS[form], []).check_for("v6e")
    assert form in finding


def test_a_finding_names_its_op_and_an_unknown_tpu_is_refused():
    program = torch.tpu.Program(FORMS["logistic"] + ' loc("aten::sigmoid")', [])
    assert program.check_for("v5p-8")[0].startswith("aten::sigmoid: ")
    with pytest.raises(RuntimeError, match="no TPU called"):
        program.check_for("v9")


@pytest.mark.usefixtures("unpadded")
def test_ops_on_the_bits_of_a_float64_and_on_single_elements_take_other_forms():
    x, index = on_tpu(2, 6, 6).requires_grad_(), torch.randint(6, (2, 6, 3)).to("tpu")

    def ops():
        F.max_pool2d(x.gather(2, index).sigmoid(), 2).sum().backward()
        return x.detach().double().signbit(), torch.linalg.qr(x.detach().double())

    assert "stablehlo.select_and_scatter" in text_of(ops)


@pytest.mark.usefixtures("unpadded")
def test_very_many_arguments_go_in_a_tuple():
    tensors = [torch.ones(1).to("tpu") for _ in range(2001)]
    with torch.tpu.dry_run(), torch.tpu.capture_programs() as programs:
        # With out=, a long list is not joined in chunks.
        _needed = torch.cat(tensors, out=torch.empty(2001, device="tpu"))
    assert [(p.tuples_arguments, p.check_for("v6e")) for p in programs] == [(True, [])]
    assert dataclasses.replace(programs[0], tuples_arguments=False).check_for("v6e")


@pytest.mark.usefixtures("unpadded")
def test_a_slices_start_is_a_constant_until_it_changes():
    x = on_tpu(4, 8)

    def rotated(rows):
        for row in rows:
            torch.cat([-x[:, 4:], x[:, :4]], 1).add(x[row]).cpu()

    assert text_of(lambda: rotated([1, 1])).count("stablehlo.dynamic_slice") == 0
    assert text_of(lambda: rotated([1, 2])).count("stablehlo.dynamic_slice") == 1


def test_a_ragged_step_masks_its_padding_in_place():
    layers, sizes = 4, {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, num_hidden_layers=layers, **sizes))
    model.to("tpu")

    def gathers_in_step(length):
        batch = torch.randint(50, (3, length)).to("tpu")
        with torch.tpu.capture_programs() as programs:
            model.zero_grad()
            model(batch, labels=batch, use_cache=False).loss.backward()
        count = sum(p.launches * p.stablehlo.count('"stablehlo.gather"') for p in programs)
        return count, any(p.padded_rules for p in programs)

    with torch.tpu.dry_run():
        with torch.tpu.padding(torch.tpu.Padding.OFF):
            fixed, _ = gathers_in_step(19)
        *_, (ragged, is_padded) = map(gathers_in_step, (19, 23, 27, 21))
    assert is_padded
    assert ragged <= fixed + 2 * layers


def test_the_forms_of_a_tpu_give_the_same_values():
    result = run_script(
        """
        import math, torch
        from torchtpu._commands import probes
        for name in ("wide_types", "indexing", "many_arguments", "experts"):
            probes.PROBES[name]()

        x = torch.randn(50, dtype=torch.float64) * 10.0 ** torch.randint(-300, 300, (50,)).double()
        x = torch.cat([x, x.new_tensor([0, -0.0, 1, 2, math.inf, -math.inf, math.nan])])
        assert torch.equal(x.to("tpu").clone().view(torch.int64).add(0).cpu(), x.view(torch.int64))

        rows = torch.arange(12.0).view(6, 2)
        assert [(rows.to("tpu")[i] + 0).tolist() for i in range(6)] == rows.tolist()
        """,
        TORCH_TPU_FORMS="tpu",
    )
    assert result.returncode == 0, result.stderr
