"""Checks every collective on each rank: under torchrun, or with `threads N` on virtual devices."""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.testing import assert_close


def of_rank(rank, *sizes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank)
    values = torch.randint(0, 7, sizes, generator=generator)
    if dtype == torch.int64:
        return values + (rank << 33)
    return (values + 1j * rank if dtype.is_complex else values).to(dtype)


def same(actual, expected):
    actual = [t.cpu() for t in actual] if isinstance(actual, list) else actual.cpu()
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def reductions(rank, ranks):
    combiners = {
        ReduceOp.SUM: torch.add,
        ReduceOp.PRODUCT: torch.mul,
        ReduceOp.MIN: torch.minimum,
        ReduceOp.MAX: torch.maximum,
        ReduceOp.BAND: torch.bitwise_and,
        ReduceOp.BOR: torch.bitwise_or,
        ReduceOp.BXOR: torch.bitwise_xor,
    }
    cases = [(op, torch.int32) for op in combiners]
    cases += [(ReduceOp.PRODUCT, torch.float32), (ReduceOp.MAX, torch.int64)]
    dtypes = [torch.float32, torch.bfloat16, torch.float64, torch.bool, torch.complex64]
    for op, dtype in cases + [(ReduceOp.SUM, dtype) for dtype in dtypes]:
        x = of_rank(rank, 2, 3, dtype=dtype).tpu()
        dist.all_reduce(x, op)
        same(x, functools.reduce(combiners[op], [of_rank(r, 2, 3, dtype=dtype) for r in ranks]))
    total = sum(of_rank(r, 2, 3) for r in ranks)
    x, y = of_rank(rank, 2, 3).tpu(), of_rank(rank, 2, 3).tpu()
    dist.all_reduce(x, ReduceOp.AVG)
    dist.all_reduce(y, dist._make_nccl_premul_sum(0.5))
    same([x, y], [total / len(ranks), total / 2])
    x = torch.tensor([torch.nan if rank == 1 else 1.0, rank]).tpu()
    dist.all_reduce(x, ReduceOp.MAX)
    same(x, torch.tensor([torch.nan, ranks[-1]]))


def views_and_copies(rank, ranks):
    base, expected = of_rank(rank, 4, 3).tpu(), of_rank(rank, 4, 3)
    before, doubled = base.clone(), base * 2
    dist.all_reduce(base[1:3].t())
    expected[1:3] = sum(of_rank(r, 4, 3) for r in ranks)[1:3]
    same([base, before, doubled], [expected, of_rank(rank, 4, 3), of_rank(rank, 4, 3) * 2])
    dist.all_reduce(torch.empty(0, device="tpu"))
    work = dist.all_reduce(scalar := torch.tensor(1.0).tpu(), async_op=True)
    assert work.get_future().wait()[0].item() == scalar.item() == len(ranks)


def rooted(rank, ranks):
    root, pieces = ranks[-1], [of_rank(r, 3) for r in ranks]
    for dtype in (torch.int64, torch.bfloat16, torch.bool):
        dist.broadcast(x := of_rank(rank, 3, dtype=dtype).tpu(), root)
        same(x, of_rank(root, 3, dtype=dtype))
    dist.broadcast(x := torch.tensor([-0.0 if rank == root else 1.0]).tpu(), root)
    assert x.cpu().signbit()
    dist.reduce(x := pieces[rank].tpu(), root)
    same(x, sum(pieces) if rank == root else pieces[rank])
    gathered = [torch.empty(3, device="tpu") for _ in ranks] if rank == root else None
    dist.gather(pieces[rank].tpu(), gathered, root)
    dist.scatter(x, gathered, root)
    same(x, pieces[rank])
    same(gathered or [], pieces if rank == root else [])
    for device in ("tpu", "cpu") if hasattr(dist, "gather_single") else ():
        whole = torch.empty(len(ranks), 3, device=device) if rank == root else None
        dist.gather_single(pieces[rank].to(device), whole, root)
        if rank == root:
            same(whole, torch.stack(pieces))


def gathers_and_scatters(rank, ranks):
    size = len(ranks)
    dist.all_gather_into_tensor(x := torch.empty(size * 2, 3).tpu(), of_rank(rank, 2, 3).tpu())
    same(x, torch.cat([of_rank(r, 2, 3) for r in ranks]))
    dist.all_gather(
        uneven := [torch.empty(r, 2).tpu() for r in ranks], of_rank(rank, rank, 2).tpu()
    )
    same(uneven, [of_rank(r, r, 2) for r in ranks])
    for dtype in (torch.float32, torch.int64):
        rows = [of_rank(r, size, 3, dtype=dtype) for r in ranks]
        dist.reduce_scatter_tensor(x := torch.empty(3, dtype=dtype).tpu(), rows[rank].tpu())
        same(x, sum(rows)[rank])
    dist.reduce_scatter(x, list(rows[rank].tpu()), ReduceOp.MIN)
    same(x, torch.stack(rows).amin(0)[rank])
    dist.all_to_all_single(x := torch.empty_like(rows[0]).tpu(), rows[rank].tpu())
    same(x, torch.stack(rows)[:, rank])
    # Rank r sends r + peer rows to each peer.
    counts = [rank + r for r in ranks]
    sent = torch.cat([of_rank(10 * rank + r, rank + r, 2) for r in ranks]).tpu()
    dist.all_to_all_single(x := torch.empty_like(sent), sent, counts, counts)
    same(x, torch.cat([of_rank(10 * r + rank, rank + r, 2) for r in ranks]))


def coalesced_and_functional(rank, ranks):
    world, pieces = dist.group.WORLD, [of_rank(r, len(ranks), 3) for r in ranks]
    x, y = pieces[rank].tpu(), torch.ones(1, dtype=torch.int32).tpu()
    with dist._coalescing_manager():
        dist.all_reduce(x)
        dist.all_reduce(y)
    same([x, y], [sum(pieces), torch.tensor([len(ranks)], dtype=torch.int32)])
    x = pieces[rank].tpu()
    same(functional.all_reduce(x, "sum", world) + 0, sum(pieces))
    same(functional.all_gather_tensor(x, 1, world) + 0, torch.cat(pieces, 1))
    same(functional.reduce_scatter_tensor(x, "avg", 0, world)[0], sum(pieces)[rank] / len(ranks))
    same(functional.all_to_all_single(x, None, None, world) + 0, torch.stack(pieces)[:, rank])
    same(functional.all_gather_into_tensor_coalesced([x], world)[0] + 0, torch.cat(pieces))


def messages(rank, ranks):
    following, preceding = (rank + 1) % len(ranks), (rank - 1) % len(ranks)
    x = torch.zeros(3).tpu()
    if rank == 0:
        dist.send(of_rank(5, 3).tpu(), 1)
    elif rank == 1:
        dist.irecv(x, 0).wait()
        same(x, of_rank(5, 3))
    batch = [dist.P2POp(dist.irecv, x, preceding)]
    batch += [dist.P2POp(dist.isend, of_rank(rank, 3).tpu(), following)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(x, of_rank(preceding, 3))


def objects_and_subgroups(rank, ranks):
    dist.all_gather_object(names := [None] * len(ranks), {"rank": rank})
    assert names == [{"rank": r} for r in ranks]
    dist.broadcast_object_list(chosen := [rank], 1)
    assert chosen == [1]
    halves = [dist.new_group(ranks[parity::2]) for parity in (0, 1)]
    dist.all_reduce(x := of_rank(rank, 2, 3).tpu(), group=halves[rank % 2])
    same(x, sum(of_rank(r, 2, 3) for r in ranks[rank % 2 :: 2]))
    dist.barrier()
    assert torch.tpu.distributed.topology_aware_mesh((1, len(ranks))).tolist() == [ranks]


def marked_regions(rank, ranks):
    @torch.tpu.distributed.spmd_safe
    def twice(x):
        dist.all_reduce(x := x * 2)
        dist.all_reduce(x := x + 1)
        return x

    same(twice(of_rank(rank, 13).tpu()), len(ranks) * (2 * sum(of_rank(r, 13) for r in ranks) + 1))


def bad_calls(rank, ranks):
    x = torch.ones(3, device="tpu")
    with pytest.raises(ValueError, match=r"all_gather: .* 3 elements in the input, but 2"):
        dist.all_gather_into_tensor(torch.empty(2 * len(ranks), device="tpu"), x)
    with pytest.raises(ValueError, match="BAND cannot be used on f32"):
        dist.all_reduce(x, ReduceOp.BAND)
    dist.all_reduce(x)
    same(x, torch.full((3,), float(len(ranks))))


CHECKS = [reductions, views_and_copies, rooted, gathers_and_scatters, coalesced_and_functional]
CHECKS += [messages, objects_and_subgroups, marked_regions, bad_calls]


def check_all(**rendezvous):
    dist.init_process_group(**rendezvous)
    assert dist.get_backend() == "tpu_dist"
    for check in CHECKS:
        check(dist.get_rank(), list(range(dist.get_world_size())))
    dist.destroy_process_group()


def on_threads(count):
    from torch.testing._internal.distributed.multi_threaded_pg import _install_threaded_pg

    def as_rank(rank):
        # A program takes its devices in the order of their ids, which is then not the ranks'.
        torch.tpu.set_device((rank + 1) % count)
        check_all(store=store, rank=rank, world_size=count, timeout=timedelta(seconds=60))

    store = dist.HashStore()
    # In torch 2.11 this lacks a list that destroying a group reads.
    type(_install_threaded_pg()).comms = []
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    with torch.tpu.capture_programs() as programs, ThreadPoolExecutor(count) as threads:
        list(threads.map(as_rank, range(count)))
    # The marked region runs only once, so nothing else could have joined its collectives.
    marked = [p.stablehlo for p in programs if "tensor<13xf32>" in p.stablehlo]
    assert [text.count('"stablehlo.all_reduce"') for text in marked] == [2]


if __name__ == "__main__":
    on_threads(int(sys.argv[2])) if sys.argv[1:] else check_all()
    print("passed")
