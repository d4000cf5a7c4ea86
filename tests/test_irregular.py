"""Loops whose programs do not simply repeat, and costs that must follow the work."""

import random
import threading

import pytest
import torch
import torch.nn.functional as F
from parity import assert_matches_cpu, assert_raises_as_cpu
from torch.testing import assert_close

from benchmarks import everyday


@pytest.mark.filterwarnings("ignore:A loop on tpu keeps compiling")
@pytest.mark.parametrize(
    "loop",
    [
        everyday.padding_sequences,
        everyday.growing_a_list,
        everyday.sharing_between_threads,
        pytest.param(everyday.augmenting_images, marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("first_sizes")
def test_a_loop_compiles_nothing_in_its_second_hundred_steps(loop):
    def results(device):
        step = loop(device)
        first = [step() for _ in range(100)]
        torch.tpu.reset_stats()
        return first + [step() for _ in range(100)]

    expected = results("cpu")
    assert_close(results("tpu"), expected)
    assert torch.tpu.stats()["compiles"] == 0


@pytest.mark.usefixtures("first_sizes")
def test_irregular_work_runs_whole_again_once_it_repeats():
    x, ops = torch.rand(5, 3), [torch.sin, torch.cos, torch.tanh, torch.neg]

    def launches(chosen):
        torch.tpu.reset_stats()
        assert_matches_cpu(lambda y: [y := op(y) for op in chosen][-1], x)
        return torch.tpu.stats()["launches"]

    draw = random.Random(0)
    assert [launches(draw.choices(ops, k=9)) for _ in range(16)][::15] == [1, 9]
    assert [launches(ops * 2) for _ in range(16)][::15] == [8, 1]


@pytest.mark.usefixtures("first_sizes")
def test_a_short_vectors_padding_does_not_spread_to_a_matrix():
    draw, ops = random.Random(0), [torch.sin, torch.cos, torch.tanh, torch.neg]
    with torch.tpu.capture_programs() as programs:
        for _ in range(24):
            x = torch.rand(draw.randint(9, 16)).to("tpu")
            for op in draw.choices(ops, k=7):
                x = op(x)
            x.cpu()
            (x[:, None] * torch.ones(7).to("tpu")).cpu()
    text = "".join(program.stablehlo for program in programs)
    assert ("<1024xf32>" in text, "<16x7xf32>" in text, "<1024x7" in text) == (True, True, False)


def in_thread(work, *arguments):
    results = []
    (thread := threading.Thread(target=lambda: results.append(work(*arguments)))).start()
    thread.join()
    return results[0]


@pytest.mark.usefixtures("unpadded")
def test_a_thread_cuts_only_its_own_work_and_what_that_needs():
    x = torch.arange(4.0).to("tpu")
    theirs = in_thread(lambda: x + 1)
    with_theirs = in_thread(x.exp)
    assert (x * 2).tolist() == [0, 2, 4, 6]
    assert torch.tpu.stats()["launches"] == 1
    x.mul_(theirs)
    assert (x.tolist(), torch.tpu.stats()["launches"]) == ([0, 2, 6, 12], 3)
    assert_close(with_theirs.cpu(), torch.arange(4.0).exp())


def test_threads_that_take_turns_on_one_tensor_see_each_others_writes():
    def steps(x):
        for index in range(6):
            in_thread(x.mul_, 2)
            before = x + 0
            in_thread(x[index].fill_, index)
            x += before
        return x

    assert_matches_cpu(steps, torch.rand(6, 2))


@pytest.mark.usefixtures("unpadded")
def test_synchronize_runs_what_a_thread_has_left_behind():
    kept = in_thread(lambda: torch.ones(3, device="tpu").cumsum(0))
    torch.tpu.synchronize()
    assert (torch.tpu.stats()["launches"], kept.tolist()) == (1, [1, 2, 3])


@pytest.mark.parametrize(
    "write",
    [
        lambda buffer, rows: buffer[2].fill_(1),
        lambda buffer, rows: buffer.index_copy_(0, rows[2:3], torch.ones(1, 64).to("tpu")),
        lambda buffer, rows: buffer.index_put_([rows[2:3]], torch.ones(64).to("tpu")),
    ],
    ids=["slice", "index_copy_", "index_put_"],
)
@pytest.mark.usefixtures("unpadded")
def test_a_write_after_a_read_does_not_copy_a_large_buffer(write):
    buffer, rows = torch.zeros(20_000, 64).to("tpu"), torch.arange(4).to("tpu")
    torch.tpu.reset_peak_memory_stats()
    before = buffer[rows].sum()
    write(buffer, rows)
    assert (before.item(), buffer[rows].sum().item()) == (0, 64)
    assert torch.tpu.max_memory_allocated() - torch.tpu.memory_allocated() < buffer.nbytes / 10


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.usefixtures("unpadded")
def test_a_long_list_is_joined_in_chunks(join, dim):
    parts = torch.rand(99, 2, 3).unbind()
    assert_matches_cpu(lambda *parts: join(parts, dim), *parts)
    with torch.tpu.capture_programs() as programs:
        join([part.to("tpu") for part in parts], dim).cpu()
    joins = [line for p in programs for line in p.stablehlo.splitlines() if "concatenate" in line]
    assert sorted(line.count("%") - 1 for line in joins) == [2, 32, 64]


@pytest.mark.parametrize(
    "last", [torch.ones(1, 3).double(), torch.ones(0), torch.ones(4, 3)], ids=str
)
def test_a_long_list_with_an_odd_part_gives_the_cpus_result(last):
    assert_matches_cpu(lambda *parts: torch.cat(parts), *torch.rand(32, 1, 3), last)


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
def test_a_long_list_with_a_wrong_part_raises(join):
    assert_raises_as_cpu(lambda *parts: join(parts), *torch.rand(32, 1, 3), torch.ones(1, 4))


@pytest.mark.parametrize("count", [2, 33])
@pytest.mark.parametrize("sizes", [(2, 3, 4), (2, 3, 4, 5), (2, 3, 4, 5, 2)])
def test_a_stack_has_the_cpus_strides(sizes, count):
    x = torch.rand(sizes).movedim(1, -1).contiguous().movedim(-1, 1)
    for dim in range(len(sizes) + 1):
        expected, actual = (torch.stack([each] * count, dim) for each in (x, x.to("tpu")))
        assert actual.stride() == expected.stride()


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.usefixtures("first_sizes")
def test_antialiased_resizing_shares_its_programs_between_sizes(mode):
    def resize(height, width):
        x = torch.rand(1, 2, height, width)
        x[0, 0, 3, 4] = torch.nan
        assert_matches_cpu(lambda x: F.interpolate(x, (12, 14), mode=mode, antialias=True), x)

    for sizes in [(17, 19), (31, 22), (20, 30), (29, 31), (23, 18)]:
        resize(*sizes)
    torch.tpu.reset_stats()
    resize(21, 19)
    assert torch.tpu.stats()["compiles"] == 0


@pytest.mark.usefixtures("unpadded")
def test_an_item_of_a_tensor_is_read_where_it_lies():
    x = torch.arange(100_000.0).to("tpu")
    assert (x[77_777].item(), x[5::30_000].tolist()) == (77_777, [5, 30_005, 60_005, 90_005])
    assert (torch.tpu.stats()["launches"], torch.tpu.stats()["downloads"]) == (0, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "nearest"},
        {"mode": "nearest-exact"},
        {"mode": "bilinear"},
        {"mode": "bilinear", "align_corners": True},
        {"mode": "bicubic"},
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.usefixtures("first_sizes")
def test_crops_of_any_size_share_the_programs_that_resize_them(options, dtype):
    with torch.tpu.padding(torch.tpu.Padding.POISON):
        for step in range(14):
            if step == 4:
                torch.tpu.reset_stats()
            x = torch.rand(2, 3, 33 + step, 62 - step).add(1).to(dtype)
            assert_matches_cpu(lambda x: F.interpolate(x, (36, 100), **options), x)
    assert torch.tpu.stats()["compiles"] == 0


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.usefixtures("first_sizes")
def test_a_sampler_that_feeds_its_sequence_back_compiles_its_model_four_times(reads):
    def sample(model, tokens):
        for _ in range(100):
            tokens = torch.cat([tokens, model(tokens).sum(1).argmax(1, keepdim=True)], 1)
            if reads:
                tokens[0, -1].item()
        return tokens.tolist()

    layers = [torch.nn.Embedding(23, 12), torch.nn.Linear(12, 12 + reads), torch.nn.Softsign()]
    model = torch.nn.Sequential(*layers).double().requires_grad_(False)
    expected = sample(model, torch.tensor([[1], [2]]))
    with torch.tpu.capture_programs() as programs:
        assert sample(model.tpu(), torch.tensor([[1], [2]]).tpu()) == expected
    assert 0 < sum("dot_general" in program.stablehlo for program in programs) <= 4


def test_copies_into_the_slices_of_a_weight_are_one_program():
    weight, parts = torch.zeros(31, 210).tpu(), [torch.randn(31, n) for n in range(1, 21)]
    for place, part in zip(weight.split(list(range(1, 21)), 1), parts, strict=True):
        place.copy_(part)
    assert torch.equal(weight.cpu(), torch.cat(parts, 1))
    assert torch.tpu.stats()["launches"] == 1
