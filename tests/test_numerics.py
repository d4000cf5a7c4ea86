from parity import run_script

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
with torch.tpu.precision(torch.tpu.Precision.HIGHEST):
    print((torch.tensor([[torch.inf]]).tpu() @ torch.ones(1, 1).tpu()).item())
"""


def test_products_round_as_one_three_or_six_bfloat16_passes():
    result = run_script(SCRIPT, TORCH_TPU_NUMERICS=" TPU")
    assert result.stdout == "1 True\n3 True\n6 False\n" * 2 + "inf\n", result.stderr
