"""A program is lowered late, for the backend that is to run it."""

import pytest
import torch
import torch.nn.functional as F
from parity import run_script


@pytest.mark.usefixtures("unpadded")
def test_any_machine_has_the_text_that_a_tpu_would_get():
    x = torch.ones(1, 2, 4, 8).to("tpu")
    with torch.tpu.capture_programs() as programs:
        (F.scaled_dot_product_attention(x, x, x)[0, 0] @ x[0, 0].T).cpu()
    for tpu in ("v6e", " V5P ", "trillium", "v6e-8", "v5p:2x2x1"):
        text = programs[0].stablehlo_for(tpu)
        assert text.count("stablehlo.dot_general") == 3
        # The CPU's form of a matmul has barriers.
        assert "barrier" not in text
    with pytest.raises(RuntimeError, match='no TPU called "v9"'):
        programs[0].stablehlo_for("v9")


@pytest.mark.parametrize("kernels", ["tuned", " Portable "])
def test_either_choice_of_kernels_gives_the_answer(kernels, tmp_path):
    script = "import torch; x = torch.ones(3, 4, device='tpu'); print((x @ x.T).sum().item())"
    result = run_script(script, TORCH_TPU_KERNELS=kernels, XLA_FLAGS=f"--xla_dump_to={tmp_path}")
    assert result.stdout == "36.0\n", result.stderr
    given = "".join(dump.read_text() for dump in tmp_path.glob("*before_optimizations.txt"))
    assert ("custom-call" in given) == (kernels == "tuned")


@pytest.mark.parametrize(
    "variables", [{"TORCH_TPU_KERNELS": "portable"}, {"TORCH_TPU_FORMS": "tpu"}]
)
def test_a_padded_batch_of_bfloat16_matmuls_needs_none_of_our_kernels(variables):
    script = """
        import torch
        x, y = torch.randint(-3, 3, (2, 9, 17, 5)).bfloat16()
        with torch.tpu.padding(torch.tpu.Padding.FORCE):
            print(torch.equal((x.to("tpu").mT @ y.to("tpu")).cpu(), x.mT @ y))
    """
    result = run_script(script, **variables)
    assert result.stdout == "True\n", result.stderr
