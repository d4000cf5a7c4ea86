import copy
import io
import pickle
import random

import pytest
import torch
from parity import assert_matches_cpu, assert_raises_as_cpu
from torch import nn


def random_view(rng, x):
    dim = rng.randrange(x.dim()) if x.dim() else None
    views = [lambda: x.unsqueeze(0), x.detach, lambda: x.data]
    if dim is not None and x.numel():
        size, other = x.size(dim), rng.randrange(x.dim())
        start = rng.randrange(size)
        views += [
            lambda: x.select(dim, start),
            lambda: x.narrow(dim, start, rng.randint(0, size - start)),
            lambda: x.transpose(dim, other),
            lambda: x.transpose(0, dim)[start :: rng.randint(1, 3)],
            lambda: x.flatten(),
            lambda: x.unfold(dim, min(2, size), 2),
            lambda: x.diagonal(0, dim, other) if dim != other else x,
            lambda: x.as_strided((2, 3), (7, 2), rng.randrange(4)) if is_large(x) else x,
        ]
    return rng.choice(views)()


def is_large(x):
    return x.untyped_storage().nbytes() >= 16 * x.itemsize


def random_write(rng, x, pool):
    source = rng.choice(pool)
    writes = [
        lambda: x.add_(rng.randint(1, 9)),
        lambda: x.neg_(),
        lambda: x.fill_(rng.randint(1, 9)),
        lambda: x.copy_(torch.arange(x.numel()).view(x.shape)),
        lambda: x.sub_(source.sum() % 7),
        lambda: torch.mul(x, 2, out=x),
        lambda: x.masked_fill_(x > 20, -1),
    ]
    rng.choice(writes)()


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_of_views_writes_and_reads(seed):
    def program(*bases):
        rng, pool, seen = random.Random(seed), list(bases), []
        for _ in range(60):
            x, action = rng.choice(pool), rng.random()
            if action < 0.45:
                pool.append(random_view(rng, x))
            elif action < 0.85:
                random_write(rng, x, pool)
            elif action < 0.9:
                pool.append(x + 1)
            else:
                seen.append(x.to("cpu", copy=True))
        layouts = [(x.shape, x.storage_offset(), x.is_contiguous()) for x in pool]
        return seen, pool, layouts

    assert_matches_cpu(program, torch.arange(60.0).view(3, 4, 5), torch.arange(24.0).view(6, 4).t())


@pytest.mark.parametrize(
    "dtype", [torch.int32, torch.int16, torch.uint8, torch.int64, torch.complex64]
)
def test_dtype_views_share_bytes(dtype):
    def through_view(x):
        view = x.view(dtype)
        before = view.clone()
        view[1, 0] = 77
        x[2] += 1
        return before, view.clone(), x.view(torch.int32).clone()

    assert_matches_cpu(through_view, torch.randn(3, 4))


def test_a_bool_view_leaves_other_bytes_alone():
    def clear_first(x):
        x.view(torch.bool)[0] = False

    assert_matches_cpu(clear_first, torch.tensor([1, 200, 7], dtype=torch.uint8))


def test_complex_views_and_lazy_conjugates():
    def mixed(z):
        z.imag.mul_(2)
        z.conj()[1:].add_(1j)
        z.conj().imag[0] = 5
        return z.conj() * z, z.conj().resolve_conj(), torch.view_as_real(z).sum(0)

    assert_matches_cpu(mixed, torch.randn(4, dtype=torch.complex64))


def test_resize_and_set_keep_elements_and_sharing():
    def reshuffle(x):
        grown = x.clone().resize_(3, 4)
        grown.view(-1)[6:] = 9
        shrunk = x.clone().resize_(4)
        window = x.new_empty(0).set_(x.untyped_storage(), 1, (2, 2), (3, 1))
        window.mul_(10)
        other = x.new_zeros(1)
        other.data = x[1]
        other.add_(1)
        return grown, shrunk, window, window.is_set_to(x), x.clone().set_().shape

    assert_matches_cpu(reshuffle, torch.arange(6.0).view(2, 3))


def test_a_storage_resized_to_zero_is_refused_until_it_is_restored():
    x = torch.ones(4).to("tpu")
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has 0"):
        x + 1
    x.untyped_storage().resize_(16)
    assert x.fill_(2).tolist() == [2] * 4


def test_a_slice_of_a_storage_shares_its_bytes():
    def through_slice(x):
        x.new_empty(0).set_(x.untyped_storage()[8:16]).neg_()

    assert_matches_cpu(through_slice, torch.arange(6.0))


def test_a_large_storage_is_sliced_on_the_device():
    x = torch.arange(1 << 20).view(1024, 1024)
    assert_matches_cpu(lambda x: (x[3, 5:9].cpu(), x[:3, 7].cpu(), x[-1, -1].item()), x)


def test_data_ptr_is_unique_and_offset():
    x, y = torch.ones(2, 3, device="tpu"), torch.ones(2, 3, device="tpu")
    assert x[1].data_ptr() == x.data_ptr() + 12
    assert x.t().data_ptr() == x.untyped_storage().data_ptr()
    assert abs(x.data_ptr() - y.data_ptr()) >= x.nbytes
    assert torch.empty(0, device="tpu").data_ptr() == 0


def test_moving_a_module_keeps_its_parameters_and_their_ties():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    weight = model[1].weight = model[0].weight
    for device in ("tpu", "cpu"):
        model.to(device)
        assert model[0].weight is model[1].weight is weight
        assert weight.device.type == device


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copies_keep_shared_storages(duplicate):
    def write_through_copy(x):
        base, column = duplicate([x, x[:, 1]])
        assert base.device == x.device
        column.zero_()
        return base, column.stride()

    assert_matches_cpu(write_through_copy, torch.randn(3, 4))


def test_pickle_and_map_location():
    x = torch.arange(6).view(2, 3).bfloat16().to("tpu").t()
    for copied, device in [
        (pickle.loads(pickle.dumps(x)), "tpu"),
        (saved_and_loaded(x, map_location="cpu"), "cpu"),
        (saved_and_loaded(x.cpu(), map_location="tpu"), "tpu"),
    ]:
        assert (copied.device.type, copied.dtype, copied.stride()) == (device, x.dtype, (1, 3))
        assert copied.tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[1:].add_(x[:-1]),
        lambda x: x[1:].copy_(x[:-1]),
        lambda x: x[:1].expand(4).add_(1),
        lambda x: torch.cat([x[:2], x[2:]], out=x),
    ],
)
def test_overlapping_writes_raise_as_on_the_cpu(write):
    assert_raises_as_cpu(write, torch.arange(4.0))


def test_overlaps_that_the_cpu_allows_run_on_the_device():
    assert_matches_cpu(lambda x: (torch.cumsum(x, 0, out=x), x[:2].add_(x[2:])), torch.arange(4.0))
