"""Decompositions and the CPU fallback, tried on ops of our own that no rule will ever serve."""

import pytest
import torch
from parity import assert_matches_cpu, run_script
from torch._decomp import decomposition_table

library = torch.library.Library("tiers", "DEF")
traces = []


def define(schema, body):
    name = schema.partition("(")[0]
    library.define(schema)
    library.impl(name, body, "CPU")

    def decomposition(*args, **kwargs):
        traces.append(name)
        return body(*args, **kwargs)

    op = getattr(torch.ops.tiers, name).default
    decomposition_table[op] = decomposition
    return op


spread = define(
    "spread(Tensor x, float by) -> (Tensor, Tensor)",
    lambda x, by: (x.t() * by + torch.tensor([1.0, 2.0], device=x.device), x.sum()),
)
nested = define("nested(Tensor[] xs) -> Tensor[]", lambda xs: [spread(x, 2.0)[0] for x in xs])
bump_ = define("bump_(Tensor(a!) x) -> Tensor(a!)", lambda x: x.add_(1))
noise = define("noise(Tensor x) -> Tensor", lambda x: torch.rand_like(x) - torch.rand_like(x))
pick = define("pick(Tensor x, Tensor index) -> Tensor", lambda x, index: x[index])
peek = define("peek(Tensor x) -> Tensor", lambda x: x * x.sum().item())


@pytest.fixture(autouse=True)
def no_traces():
    traces.clear()


def test_a_decomposition_is_traced_once_for_each_signature():
    for _ in range(3):
        assert_matches_cpu(lambda x: spread(x, 3.0), torch.randn(2, 3))
    assert traces == ["spread"]
    assert_matches_cpu(lambda x: spread(x, 4.0), torch.randn(2, 3))
    assert_matches_cpu(lambda x: spread(x.t(), 4.0), torch.randn(3, 2))
    assert traces == ["spread"] * 3


def test_decompositions_nest_and_write_through_views():
    assert_matches_cpu(nested, [torch.randn(2, 1), torch.randn(2, 5)])
    assert_matches_cpu(lambda x: [bump_(x[:, i]) for i in range(3)], torch.randn(2, 3))
    assert traces.count("bump_") == 1


def test_a_replayed_decomposition_draws_anew_and_follows_the_seed():
    x, draws = torch.zeros(8).to("tpu"), []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        draws.append(noise(x).tolist())
    assert draws[0] == draws[2] != draws[1]
    assert 0 not in draws[0]


def test_a_replayed_decomposition_keeps_its_checks():
    x = torch.arange(3).to("tpu")
    assert pick(x, torch.tensor([2]).to("tpu")).item() == 2
    with pytest.raises(IndexError):
        pick(x, torch.tensor([3]).to("tpu")).item()


def test_a_decomposition_that_reads_values_is_not_replayed():
    with pytest.raises(NotImplementedError, match=r"peek.*reads values.*TORCH_TPU_FALLBACK=error"):
        peek(torch.ones(2).to("tpu"))


def test_an_op_may_be_defined_anew_with_another_schema():
    x = torch.ones(2).to("tpu")
    for schema, arguments, expected in [("", (), 1), (", float by, Tensor y", (3.0, x), 4)]:
        with torch.library._scoped_library("anew", "DEF") as scoped:
            scoped.define(f"scale(Tensor x{schema}) -> Tensor")
            op = torch.ops.anew.scale.default
            scoped.impl("scale", body := lambda x, by=1, y=0: x * by + y, "CPU")
            decomposition_table[op] = body
            assert op(x, *arguments).tolist() == [expected] * 2
            del decomposition_table[op]


def test_the_fallback_is_right_counted_and_warns_once():
    result = run_script(
        """
        import warnings, torch
        library = torch.library.Library("mine", "DEF")
        library.define("shift_(Tensor(a!) x, Tensor y, Generator? generator=None) -> Tensor")
        def shift_(x, y, generator=None):
            x.add_(1)
            return y + torch.rand((), generator=generator)
        library.impl("shift_", shift_, "CPU")

        x, results = torch.zeros(2, 2, device="tpu"), []
        warnings.simplefilter("always")
        for _ in range(2):
            torch.manual_seed(3)
            results.append(torch.ops.mine.shift_(x[:, 1], x))
        assert x.tolist() == [[0, 2], [0, 2]]
        assert results[0].is_tpu and results[0].floor().tolist() == [[0, 1], [0, 1]]
        assert results[0][0, 0].item() == results[1][0, 0].item()
        print(torch.tpu.stats()["fallbacks"])
        """
    )
    assert result.stdout == "{'mine::shift_': 2}\n", result.stderr
    assert result.stderr.count("mine::shift_") == 1
