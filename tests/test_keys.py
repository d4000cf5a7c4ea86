"""Calls that are nearly alike must not share what a cache remembers."""

import pytest
import torch
from parity import run_script


def test_a_number_and_a_tensor_may_swap_places():
    t = torch.tensor(8.0).to("tpu")
    assert [(t - 1).item(), (1 - t).item()] == [7, -7]
    assert [torch.sub(t, 1).item(), torch.sub(1, t).item()] == [7, -7]
    assert torch.linspace(t, 10.0, 3, device="tpu").tolist() == [8, 9, 10]
    assert torch.linspace(10.0, t, 3, device="tpu").tolist() == [10, 9, 8]


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_autograd_sees_that_an_optimizer_changed_a_weight(optimizer):
    weight = torch.nn.Parameter(torch.randn(3, 3).to("tpu"))
    loss = (weight @ weight).sum()
    loss.backward(retain_graph=True)
    optimizer([weight], lr=1.0).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


HITS_OF_EVERY_KIND = """
import torch, torch.nn.functional as F
weight = torch.ones(4, 4, device="tpu", requires_grad=True)
compiled = torch.compile(lambda x: (x @ weight).tanh().sum(), dynamic=False)
for length in (5, 6, 7, 7):
    x = torch.ones(length, 4, device="tpu")
    four = F.pixel_shuffle(x[None, :4, :1, None].clone(), 2).sum()
    x[1:, :2] = four + x[1:, 2:].heaviside(x[0, 0])
    compiled(x[:4]).backward()
    print(x.sum().item())
print(torch.tpu.stats()["cache_hits"] > 0)
"""


def test_verifying_changes_no_answer_with_a_cold_or_a_warm_disk(tmp_path):
    settings = {"TORCH_TPU_VERIFY": "1", "TORCH_TPU_CACHE_DIR": str(tmp_path)}
    for is_warm in (False, True):
        result = run_script(HITS_OF_EVERY_KIND, **settings)
        assert result.stdout == f"52.0\n64.0\n76.0\n76.0\n{is_warm}\n", result.stderr


def test_verifying_finds_a_decomposition_that_depends_on_more_than_its_arguments():
    script = """
        import torch
        from torch._decomp import decomposition_table
        library = torch.library.Library("demo", "DEF")
        library.define("scaled(Tensor x) -> Tensor")
        factors = iter([2, 3])
        decomposition_table[torch.ops.demo.scaled.default] = lambda x: x * next(factors)
        for _ in range(2):
            print(torch.ops.demo.scaled(torch.ones((), device="tpu")).item())
        """
    result = run_script(script, TORCH_TPU_VERIFY="1")
    assert result.stdout == "2.0\n"
    assert "the cached kernel for demo::scaled is not what this call needs" in result.stderr
