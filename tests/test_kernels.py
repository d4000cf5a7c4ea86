"""The tuned kernels of the CPU backend, at sizes that are divided among threads."""

import random

import pytest
import torch
import torch.nn.functional as F
from parity import assert_matches_cpu, run_script


def whole_numbers(*sizes, dtype=torch.float32):
    """Sums of their products are exact, so any order of summing gives the same bits."""
    return torch.randint(-3, 4, sizes).to(dtype)


def assert_exact(function, *inputs):
    """Compare the result and the gradients with those that `cpu` gives in float64."""
    outcomes = []
    for device, dtype in [("cpu", torch.float64), ("tpu", inputs[0].dtype)]:
        leaves = [x.to(device, dtype).requires_grad_() for x in inputs]
        result = function(*leaves)
        torch.manual_seed(0)
        gradient = whole_numbers(*result.shape).to(device, dtype)
        outcomes.append([result, *torch.autograd.grad(result, leaves, gradient)])
    for want, got in zip(*outcomes, strict=True):
        assert torch.equal(got.cpu(), want.to(got.dtype))


def shuffled(draw, *sizes):
    """Return a tensor whose dimensions lie in memory in any order."""
    order = draw.sample(range(len(sizes)), len(sizes))
    return torch.empty_permuted(sizes, order).copy_(whole_numbers(*sizes))


SEEDS = [*range(20), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(20, 400))]


@pytest.fixture(autouse=True)
def exact_sizes():
    with torch.tpu.padding(torch.tpu.Padding.OFF):
        yield


@pytest.mark.parametrize("seed", SEEDS)
def test_matmuls_in_any_layout(seed):
    draw = random.Random(seed)
    rows, summed, columns = draw.choices([1, 2, 17, 150, 333], k=3)
    batch = draw.choices([1, 2, 3], k=draw.randrange(3))
    left, right = ([draw.choice([1, size, size]) for size in batch] for _ in "lr")
    x, y = shuffled(draw, *left, rows, summed), shuffled(draw, *right, summed, columns)
    assert_exact(torch.matmul, x, y)


@pytest.mark.parametrize("seed", SEEDS)
def test_convolutions_of_any_geometry(seed):
    draw = random.Random(seed)
    rank, batch = draw.choice([1, 2, 2, 2, 3]), draw.choice([1, 2, 5])
    groups, inputs, outputs = draw.choice(
        [(1, 3, 20), (1, 40, 50), (1, 64, 96), (3, 8, 24), (2, 32, 1), (40, 1, 1), (24, 1, 2)]
    )
    kernel, stride, dilation = (
        draw.choices(each, k=rank) for each in ([1, 2, 3, 3, 5], *[[1, 1, 2, 3]] * 2)
    )
    padding = draw.choices([0, 1, 1, 4], k=rank)
    extent = [0, 300, 24, 6][rank]
    sizes = [(k - 1) * d + draw.randint(1, extent) for k, d in zip(kernel, dilation, strict=True)]
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    name, channels = f"conv{rank}d", (groups * outputs, inputs)
    if draw.random() < 0.3:
        name, channels = f"conv_transpose{rank}d", (groups * inputs, outputs)
        options["padding"] = [
            min(p, (size - 1) // 2) for p, size in zip(padding, sizes, strict=True)
        ]
        options["output_padding"] = [
            draw.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)
        ]
    x, weight = shuffled(draw, batch, groups * inputs, *sizes), shuffled(draw, *channels, *kernel)
    assert_exact(lambda x, weight: getattr(F, name)(x, weight, **options), x, weight)


@pytest.mark.parametrize(("side", "stride", "dilation"), [(1, 1, 1), (5, 2, 1), (6, 1, 2)])
def test_large_weights_on_tiny_images(side, stride, dilation):
    x, weight = whole_numbers(3, 10, side, side + 1), whole_numbers(130, 10, 3, 2)
    assert_exact(lambda x, weight: F.conv2d(x, weight, None, stride, dilation, dilation), x, weight)


@pytest.mark.parametrize("options", [(3, 2, 1), (2, 2, 0), ((3, 2), (1, 2), 1, (2, 1), True)])
def test_max_pooling_picks_the_element_that_cpu_picks(options):
    x = torch.tensor([-torch.inf, -torch.inf, -torch.inf, 0, 1, torch.nan])[
        torch.randint(6, (9, 3, 7, 8))
    ]
    x[0] = -torch.inf
    assert_matches_cpu(lambda x: F.max_pool2d(x, *options, return_indices=True), x)
    assert_exact(lambda x: F.max_pool2d(x, *options), whole_numbers(2, 3, 7, 8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_are_summed_in_float32(dtype):
    assert_exact(
        F.linear, whole_numbers(150, 333, dtype=dtype), whole_numbers(70, 333, dtype=dtype)
    )
    assert_exact(F.linear, whole_numbers(1, 333, dtype=dtype), whole_numbers(70, 333, dtype=dtype))
    assert_exact(
        F.conv2d,
        whole_numbers(4, 32, 14, 14, dtype=dtype),
        whole_numbers(48, 32, 3, 3, dtype=dtype),
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_sums_over_any_dimensions(seed):
    draw = random.Random(seed)
    sizes = [draw.choice([129, 2049, 5000]), *draw.choices([1, 2, 5, 12], k=draw.randrange(4))]
    draw.shuffle(sizes)
    dims = draw.sample(range(len(sizes)), draw.randint(1, len(sizes)))
    assert_exact(lambda x: x.sum(dims), shuffled(draw, *sizes))


@pytest.mark.parametrize("sizes", [(3_000_000,), (1_000_000, 8)])
def test_a_long_sum_keeps_its_digits(sizes):
    x = torch.rand(sizes)
    torch.testing.assert_close(x.to("tpu").sum(0).cpu(), x.double().sum(0).float())


def test_every_thread_flushes_denormals():
    x = torch.full((512, 512), 1e-22, device="tpu")
    assert not any((x @ x).view(torch.int32).any() for _ in range(20))


WORKERS = """
import pathlib, torch, torchtpu._host
torch.set_num_threads({threads})
torchtpu._host._onednn = {library}
x = torch.ones(512, 512, device="tpu")
names = [name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")]
print((x @ x).mean().item(), sum("Eigen" in name for name in names))
"""


def test_the_pool_has_pytorchs_number_of_threads():
    result = run_script(WORKERS.format(threads=5, library="torchtpu._host._onednn"))
    assert result.stdout == "512.0 5\n", result.stderr


@pytest.mark.parametrize("library", ["", __file__], ids=["absent", "broken"])
def test_xlas_own_kernels_run_without_the_library(library):
    result = run_script(WORKERS.format(threads=1, library=f"lambda: {library!r}"))
    assert result.stdout == "512.0 1\n", result.stderr
    assert ("will be slower, since oneDNN did not load" in result.stderr) == bool(library)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_extrema_of_long_rows_keep_nan_and_infinities(dtype):
    x = torch.randn(9, 10, 101).to(dtype)
    x[0, 0, -1], x[0, 1], x[0, 2] = torch.nan, -torch.inf, torch.inf
    assert_matches_cpu(lambda x: (x.amax(2), x.amin((1, 2)), x[1:].max()), x, rtol=0, atol=0)


@pytest.mark.parametrize("columns", [1, 40, 700])
def test_large_groups_are_shared_among_threads(columns):
    ends = [1, 1, 590, 600]

    def grouped(x, weights):
        if x.is_cpu:
            return torch.cat(list(map(torch.mm, x.tensor_split(ends[:-1]), weights.mT)))
        return F.grouped_mm(x, weights.mT, offs=torch.tensor(ends).int().to("tpu"))

    assert_exact(grouped, whole_numbers(600, 200), whole_numbers(4, columns, 200))
