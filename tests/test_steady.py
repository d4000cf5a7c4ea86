"""The launches of a steady loop are merged, and `explain()` says whether a loop is steady."""

import inspect

import pytest
import torch
from parity import run_script

LOOP = """
import copy, torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 8)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
            for _ in range(8)
        )

    def forward(self, tokens, look=None):
        x = self.embedding(tokens)
        for index, layer in enumerate(self.layers):
            x = x + layer(x).tanh()
            if look and index == 5:
                x = look(x)
        return x.square().mean()

class Training:
    def __init__(self, device):
        torch.manual_seed(0)
        self.device, self.model = device, Model().to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)

    def step(self, length=5, look=None, parts=1, last=8):
        self.optimizer.zero_grad()
        for _ in range(parts):
            tokens = torch.arange(length).remainder(9).add(last - 8)
            loss = self.model(tokens.to(self.device), look)
            loss.backward()
        self.optimizer.step()
        return loss.item()

ours, theirs = Training("tpu"), Training("cpu")

def step(**how):
    torch.tpu.reset_stats()
    torch.testing.assert_close(ours.step(**how), theirs.step(**how), rtol=1e-4, atol=1e-5)
    return torch.tpu.stats()
"""


def passes(script, **environment):
    result = run_script(LOOP + inspect.cleandoc(script), **environment)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_a_short_loop_compiles_no_merged_program_and_a_long_one_has_few_launches():
    passes(
        """
        apart = [step() for _ in range(4)][-1]["launches"]
        assert not any(step()["compiles"] for _ in range(100))
        for _ in range(2000):
            ours.step(), theirs.step()
        last = step()
        assert last["launches"] <= 3 < apart / 2 and last["compiles"] == 0, (apart, last)
        """
    )


def test_a_steady_step_may_differ_or_fail_and_the_next_is_merged_again():
    passes(
        """
        merged = [step() for _ in range(6)][-1]["launches"]
        kept = []
        for look in (torch.sin, lambda x: x * x.sum().item(), lambda x: kept.append(x) or x):
            assert step(look=look)["launches"] > 0
            assert (step()["launches"], step()["compiles"]) == (merged, 0)
        torch.testing.assert_close(kept[0].cpu(), kept[1], rtol=1e-4, atol=1e-4)
        for each in ours, theirs:
            try:
                each.step(length=5, last=20)
            except IndexError:
                kept.clear()
            assert not kept
            kept.append(None)
        assert step()["launches"] == merged <= 3
        """,
        TORCH_TPU_MERGE="early",
    )


@pytest.mark.parametrize(
    ("steps", "most_launches"),
    [
        pytest.param("[dict(parts=3)] * 8", 5, id="accumulation"),
        pytest.param("[dict(), dict(look=torch.sin)] * 6", 3, id="alternation"),
        pytest.param("[dict(length=17 + 7 * i % 15) for i in range(40)]", 5, id="padded"),
    ],
)
def test_other_kinds_of_steady_loop_are_merged_too(steps, most_launches):
    passes(
        f"""
        for last in [step(**how) for how in {steps}][-2:]:
            assert last["launches"] <= {most_launches} and last["compiles"] == 0, last
        """,
        TORCH_TPU_MERGE="early",
    )


def test_a_deterministic_run_that_is_resumed_once_steady_has_the_bits_of_an_unbroken_one():
    passes(
        """
        torch.use_deterministic_algorithms(True)
        assert [step() for _ in range(8)][-1]["predicted_ops"] > 0
        saved = copy.deepcopy((ours.model.state_dict(), ours.optimizer.state_dict()))
        unbroken = [ours.step() for _ in range(6)]
        torch.tpu.reset_history()
        resumed = Training("tpu")
        resumed.model.load_state_dict(saved[0])
        resumed.optimizer.load_state_dict(saved[1])
        assert [resumed.step() for _ in range(6)] == unbroken
        torch.testing.assert_close(
            resumed.model.state_dict(), ours.model.state_dict(), rtol=0, atol=0
        )
        """,
        TORCH_TPU_MERGE="early",
    )


def explained(extra_work):
    weight = torch.ones(4, device="tpu", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.01)
    with torch.tpu.explain() as report:
        for step in range(12):
            optimizer.zero_grad()
            extra_work(weight.square(), step).sum().backward()
            optimizer.step()
    return report


def test_explain_finds_a_loop_steady_whose_steps_alternate():
    report = explained(lambda x, step: x.sin() if step % 2 else x.cos())
    assert (report.is_steady, report.changes) == (True, [])
    assert str(report).endswith("The loop is steady.")


def test_explain_names_the_line_that_keeps_a_loop_from_being_steady():
    def deeper_each_step(x, step):
        for _ in range(step):
            x = x.tanh()
        return x

    report = explained(deeper_each_step)
    assert report.is_steady is False
    line = deeper_each_step.__code__.co_firstlineno + 2
    assert (report.changes[0].file, report.changes[0].line) == (__file__, line)
    assert "The loop is not steady:" in str(report)


def test_explain_gives_no_verdict_on_a_block_without_a_loop():
    with torch.tpu.explain() as report:
        torch.ones(3, device="tpu").sum().item()
    assert report.is_steady is None
