"""torch.tpu, and the habits that carry over from torch.cuda."""

import pytest
import torch
import torch.nn.functional as F
from parity import assert_matches_cpu
from torch import nn
from torch.utils.checkpoint import checkpoint

from _torchtpu_chips import find_tpus


@pytest.mark.usefixtures("unpadded")
def test_tensors_move_by_every_name():
    x = torch.ones(2)
    for moved in (
        x.to("tpu"),
        x.tpu(),
        torch.ones(2, device=torch.accelerator.current_accelerator()),
    ):
        assert moved.is_tpu
        assert repr(moved) == "tensor([1., 1.], device='tpu:0')"
    assert torch.tpu.stats()["compiles"] <= 1


def test_devices_are_chosen_and_restored():
    assert torch.tpu.is_available()
    assert torch.tpu.device_count() == torch.accelerator.device_count() == 2
    with torch.tpu.device("tpu:1"):
        x = torch.arange(3, device="tpu")
        with torch.tpu.device(None):
            assert torch.tpu.current_device() == 1
    assert (torch.tpu.current_device(), (x + 1).device) == (0, torch.device("tpu:1"))
    with torch.tpu.device_of(x):
        assert torch.tpu.current_device() == 1
    assert (x.to("tpu:0") * 2).tolist() == [0, 2, 4]
    assert torch.tpu.get_device_properties(1).total_memory > 0
    with pytest.raises(RuntimeError, match="no device tpu:2"):
        torch.tpu.set_device(2)
    with pytest.raises(ValueError, match="tpu device"):
        torch.tpu.synchronize("cpu")


def test_gradients_flow_between_devices():
    x = torch.ones(2, requires_grad=True)
    (x.to("tpu:1") * 3).to("tpu:0").sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_only_tpus_that_may_be_opened_are_counted(tmp_path):
    bus, files = tmp_path / "bus", tmp_path / "dev"
    (files / "vfio").mkdir(parents=True)
    others, chips = [(0x1AE0, 0x42), (0x10DE, 0x6F)], [(0x1AE0, 0x83)] * 3
    for group, (vendor, device) in enumerate(others + chips):
        (slot := bus / f"0000:00:0{group}.0").mkdir(parents=True)
        (slot / "vendor").write_text(f"{vendor:#06x}\n")
        (slot / "device").write_text(f"{device:#06x}\n")
        (slot / "iommu_group").symlink_to(f"../../groups/{group}")
    for group in range(3):
        (files / "vfio" / str(group)).symlink_to("/dev/null")
    # A sandbox may leave a plain file in the place of a chip that is not its own.
    (files / "vfio/3").touch()
    assert find_tpus(bus, files) == ["0x0083"]
    for chip in range(2):
        (files / f"accel{chip}").symlink_to("/dev/null")
    assert len(find_tpus(bus, files)) == 2


def draw(generator=None):
    return torch.rand(4, device="tpu", generator=generator).tolist()


def test_seeds_and_states_repeat_draws():
    torch.manual_seed(7)
    first, state, second = draw(), torch.tpu.get_rng_state(), draw()
    assert (first != second, torch.tpu.initial_seed()) == (True, 7)
    torch.tpu.set_rng_state(state)
    with torch.random.fork_rng(devices=[0], device_type="tpu"):
        assert draw() == second
    assert draw(torch.Generator("tpu").manual_seed(7)) == first
    assert draw() == second
    assert torch.tpu.default_generators[1].initial_seed() == 7
    with pytest.raises(RuntimeError, match="16 bytes"):
        torch.tpu.set_rng_state(torch.get_rng_state())
    with pytest.raises(RuntimeError, match="generator"):
        draw(torch.Generator())


def test_a_saved_state_gives_the_draws_that_it_always_gave():
    state = bytes.fromhex("2a00000000000000 0800000000000000")
    torch.tpu.set_rng_state(torch.tensor(list(state), dtype=torch.uint8))
    # Threefry of positions 0 to 3, worked out apart from the device.
    assert [int(x * 2**24) for x in draw()] == [9227522, 5027631, 2992001, 7012856]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout_masks(reentrant):
    def block(x):
        return F.scaled_dot_product_attention(x, x, F.dropout(x), dropout_p=0.5)

    def run(call):
        torch.manual_seed(1)
        x = torch.randn(1, 2, 8, 4).to("tpu").requires_grad_()
        call(x).square().sum().backward()
        return x.grad.cpu(), draw()

    torch.testing.assert_close(
        run(lambda x: checkpoint(block, x, use_reentrant=reentrant)), run(block)
    )


def test_autocast_lowers_products_and_keeps_state_in_float32():
    model = nn.Sequential(nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4), nn.Linear(4, 2)).to("tpu")
    x = torch.randn(6, 3, 5).to("tpu")
    with torch.autocast("tpu", dtype=torch.bfloat16):
        y = model(x)
        dtypes = y.dtype, y.softmax(1).dtype, F.mse_loss(y, y).dtype
    y.float().square().sum().backward()
    assert dtypes == (torch.bfloat16, torch.float32, torch.float32)
    assert model[0].weight.grad.dtype == model[1].running_mean.dtype == torch.float32
    torch.testing.assert_close(y.float(), model(x), rtol=0.05, atol=0.05)


def test_sparse_gradients_accumulate_and_train():
    def train(table, ids):
        table = nn.Parameter(table)
        for rows in ids:
            F.embedding(rows, table, sparse=True).square().sum().backward()
        F.embedding_bag(ids, table, sparse=True).square().sum().backward()
        torch.optim.SGD([table], lr=0.5).step()
        return table.grad.is_sparse, table.grad.to_dense(), table

    assert_matches_cpu(train, torch.randn(5, 2), torch.tensor([[1, 3, 1], [0, 1, 4]]))
