"""What a process did earlier must not decide for good how later work runs."""

import random
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from parity import run_script
from torch import nn


def padding_of_each_step(step, sizes):
    """Return the rules that each step runs padded, from a fresh history."""
    torch.tpu.reset_history()
    notes, results = [], []
    for size in sizes:
        with torch.tpu.capture_programs() as programs:
            results.append(step(size))
        notes.append({rule for program in programs for rule in program.padded_rules})
    return notes


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_a_print_changes_no_padding(has_optimizer):
    def loop(log):
        stages = nn.ModuleList(nn.Conv1d(3, 3, 2, 2) for _ in range(3)).to("tpu")
        optimizer = torch.optim.SGD(stages.parameters(), 0.1)

        def step(length):
            x = torch.ones(2, 3, length).to("tpu")
            with torch.set_grad_enabled(has_optimizer):
                for stage in stages:
                    loss = (x := stage(x).asinh()).mean()
                    log(loss)
            if has_optimizer:
                loss.backward()
                log(loss)
                optimizer.step()
                log(loss)
            return loss

        # The stages differ within a step, which is no change. The length settles in the end.
        return [bool(rules) for rules in padding_of_each_step(step, [80, 80, *[104] * 18])]

    assert loop(torch.Tensor.item) == loop(id) == [False] * 2 + [True] * 16 + [False] * 2


def test_a_ragged_loop_after_a_sweep_runs_as_in_a_new_process():
    draw = random.Random(0)

    def last_step(widths, steps):
        first, second = nn.Linear(*widths[:2]), nn.Linear(*widths[1:])
        model = nn.Sequential(first, nn.Softsign(), second).to("tpu")
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for _ in range(steps):
            x = torch.randn(draw.randint(17, 31), widths[0])
            with torch.tpu.capture_programs() as programs:
                optimizer.zero_grad()
                F.mse_loss(model(x.to("tpu")), torch.ones(len(x), widths[2]).to("tpu")).backward()
                optimizer.step()
        return [(program.launches, program.stablehlo) for program in programs]

    torch.tpu.reset_history()
    with torch.tpu.dry_run():
        new = last_step([600, 50, 5], 30)
        torch.tpu.reset_history()
        for _ in range(24):
            swept = last_step([draw.randint(33, 63) for _ in range(3)], 2)
        # The last trials share programs in which even the weights are padded.
        assert ("<64x64xf32>" in swept[0][1], len(new)) == (True, 2)
        assert last_step([600, 50, 5], 30) == new


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(24, 24)

    def forward(self, x):
        mask = torch.ones(x.shape[1], 1, device=x.device).cumsum(0)
        return super().forward(x / mask + torch.ones_like(x)).softmax(1) + x


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic")
def test_a_deterministic_run_resumes_bit_for_bit_and_stops_compiling():
    def train(steps, saved=None):
        torch.tpu.reset_history()
        # It is made on the device, so that work is pending when the first step begins.
        with torch.device("tpu"):
            model = nn.Sequential(*(Masked() for _ in range(12)))
        optimizer, states = torch.optim.AdamW(model.parameters()), []
        if saved:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        for step in steps:
            x = torch.randn(4, 35 + 3 * step, 24, generator=torch.Generator().manual_seed(step))
            optimizer.zero_grad()
            model(x.to("tpu")).square().mean().backward()
            optimizer.step()
            state = torch.utils._pytree.tree_map_only(
                torch.Tensor,
                lambda tensor: tensor.to("cpu", copy=True),
                (model.state_dict(), optimizer.state_dict()),
            )
            states.append((state, torch.tpu.stats()["compiles"]))
        return zip(*states, strict=True)

    whole, compiles = train(range(8))
    resumed, _ = train(range(4, 8), whole[3])
    torch.testing.assert_close(resumed[-1][0], whole[-1][0], rtol=0, atol=0)
    assert compiles[-1] == compiles[1]


def test_the_history_can_be_printed_and_reset():
    torch.tpu.reset_history()
    for size in (20, 27):
        torch.ones(size).to("tpu").atanh().cpu()
    assert "aten::atanh: it is padded from 27 to 32" in torch.tpu.history()
    torch.tpu.reset_history()
    assert "atanh" not in torch.tpu.history()


def test_the_manual_shows_the_schedules_that_its_loop_prints():
    page = (Path(__file__).parent.parent / "docs/architecture.md").read_text()
    loop, shown = re.search(r"```python\n(.*?)```.*?```text\n(.*?)```", page, re.DOTALL).groups()
    assert run_script(loop, TORCH_TPU_PRINT_SCHEDULES="1").stderr.endswith(shown)
