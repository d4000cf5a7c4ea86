import pytest
import torch
import torch.nn.functional as F
from parity import assert_raises_as_cpu

MISTAKES = {
    "broadcast": lambda x: x + x.t(),
    "product shapes": lambda x: x @ x,
    "product dtypes": lambda x: x @ x.t().double(),
    "dimension": lambda x: x.sum(2),
    "softmax of ints": lambda x: x.long().softmax(0),
    "bitwise on floats": lambda x: x & x,
    "in-place cast": lambda x: x.long().add_(0.5),
    "in-place growth": lambda x: x[:1].add_(x),
    "overflow": lambda x: x.to(torch.int8).fill_(1000),
    "cat": lambda x: torch.cat([x, x.t()]),
    "view": lambda x: x.t().view(6),
    "float indices": lambda x: F.embedding(x, x),
    "too many indices": lambda x: x[x > 0, x > 0],
    "layer norm": lambda x: F.layer_norm(x, [2]),
    "channels": lambda x: F.conv1d(x[None], x[None].mT),
    "kernel too large": lambda x: F.max_pool2d(x[None], 5),
    "labels": lambda x: F.cross_entropy(x, x[0].long()),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 2, x.t()[None, None]),
    "empty max": lambda x: x[:0].max(),
    "dropout": lambda x: x.bernoulli_(1.5),
    "range": lambda x: torch.arange(0, 5, -1, device=x.device),
    "zero divisor": lambda x: x.long() // 0,
    "foreach": lambda x: torch._foreach_add_([x], [x.t()]),
    "complex weight": lambda x: x.lerp(x, 1j),
    "fill of repeats": lambda x: x[:1].expand(2, 3).fill_(x.sum()),
    "item": lambda x: x.item(),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_raises_at_the_call_as_on_the_cpu(mistake):
    assert_raises_as_cpu(mistake, torch.ones(2, 3))


def test_a_number_is_checked_at_every_call_of_a_known_signature():
    x = torch.zeros(2, dtype=torch.int8).to("tpu").fill_(100)
    with pytest.raises(RuntimeError, match="overflow"):
        x.fill_(200)
    assert x.tolist() == [100, 100]


@pytest.mark.parametrize("other", ["cpu", "tpu:1"])
def test_mixed_devices_raise(other):
    x, y = torch.ones(2, 2, device="tpu"), torch.ones(2, 2, device=other)
    for mix in (torch.add, torch.mm, lambda a, b: torch.cat([a, b]), torch.Tensor.mul_):
        for pair in ((x, y), (y, x)):
            with pytest.raises(RuntimeError, match="same device"):
                mix(*pair)


def test_cpu_scalars_and_indices_mix_as_with_cuda():
    x = torch.arange(3.0).to("tpu")
    assert (torch.tensor(2.0) * x)[torch.tensor([2, 0])].tolist() == [4, 0]
    with pytest.raises(RuntimeError, match="same device"):
        torch.tensor(2.0).add_(x[0])


def test_a_missing_device_raises():
    with pytest.raises(RuntimeError, match="no device tpu:2"):
        torch.ones(1, device="tpu:2")


@pytest.mark.parametrize(
    ("name", "error", "use"),
    [
        ("embedding", IndexError, lambda table, index: F.embedding(index, table)),
        ("index", IndexError, lambda table, index: table[index]),
        ("index_put", IndexError, lambda table, index: table.index_put_([index], table[0] * 2)),
        ("gather", RuntimeError, lambda table, index: table.gather(0, index[None])),
        ("nll_loss", IndexError, lambda table, index: F.nll_loss(table[:2], index)),
    ],
)
@pytest.mark.parametrize("bad", [3, -4, 2**32])
def test_an_index_out_of_range_raises_at_the_next_read(name, error, use, bad):
    table = torch.ones(3, 3).to("tpu")
    result = use(table, torch.tensor([0, bad]).to("tpu"))
    with pytest.raises(error, match=name):
        result.cpu()
    assert table[1:].sum().item() == 6


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_dividing_by_zeros_that_the_compiler_can_see_raises(divide, dtype):
    zeros = torch.zeros(3, dtype=dtype, device="tpu")
    quotients = divide(zeros, zeros), divide(torch.arange(3, dtype=dtype, device="tpu"), zeros)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        quotients[0].cpu()


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_a_divisor_that_wraps_to_zero_raises(divide):
    assert_raises_as_cpu(lambda x: divide(x, 256), torch.ones(2, dtype=torch.int8))


def test_an_index_that_picks_no_element_is_not_checked():
    assert torch.ones(0, 4, device="tpu")[:, torch.tensor([8, 9])].cpu().shape == (0, 2)


def test_a_bad_index_raises_even_if_its_result_is_dropped():
    torch.ones(3).to("tpu")[torch.tensor([3])]
    with pytest.raises(IndexError):
        torch.tpu.synchronize()


def test_an_impossible_allocation_raises_and_leaves_the_device_usable():
    with pytest.raises(torch.OutOfMemoryError, match=r"allocate 1\.0 PiB"):
        torch.ones(1 << 48, device="tpu")
    assert torch.ones(2, device="tpu").sum().item() == 2
