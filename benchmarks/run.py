"""Times `tpu` against `cpu`. The contenders take turns within one run, so that load hits both."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from gpt import GPT, Config, train_step

# A contender does one round of work, and returns a result that it has read to the host.
Contender = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Workload:
    name: str
    make: Callable[[str], Contender]
    rounds: int
    units_per_round: int
    unit: str


def gpt_step(device: str) -> Contender:
    torch.manual_seed(0)
    config = Config(layers=4, width=256, heads=4, length=128, vocabulary=2048)
    model = GPT(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    tokens = torch.randint(config.vocabulary, (8, config.length + 1))
    return lambda: train_step(model, optimizer, tokens.to(device)).cpu()


def small_ops(device: str) -> Contender:
    torch.manual_seed(0)
    start, other = (torch.rand(8, 8).to(device) for _ in range(2))

    def chain() -> torch.Tensor:
        x = start
        for _ in range(200):
            x = ((x + other) * 0.5).tanh().t() - other
        return x.cpu()

    return chain


WORKLOADS = [
    Workload("GPT training step", gpt_step, rounds=20, units_per_round=1, unit="ms"),
    Workload(
        "Small op, in a chain of 1,000", small_ops, rounds=200, units_per_round=1000, unit="us"
    ),
]
WARM_UP_ROUNDS = 3


def measure(workload: Workload) -> dict[str, list[float]]:
    contenders = {device: workload.make(device) for device in ("tpu", "cpu")}
    seconds: dict[str, list[float]] = {device: [] for device in contenders}
    for _ in range(WARM_UP_ROUNDS + workload.rounds):
        results = []
        for device, contender in contenders.items():
            started = time.perf_counter()
            results.append(contender())
            seconds[device].append(time.perf_counter() - started)
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    return seconds


def main() -> None:
    print(f"torch {torch.__version__}, backend {torch.tpu.get_device_properties().platform}\n")
    print("| Workload | `tpu` | `cpu` | Ratio (quartiles) | First round on `tpu` |")
    print("|---|---|---|---|---|")
    for workload in WORKLOADS:
        seconds = measure(workload)
        tpu, cpu = (times[WARM_UP_ROUNDS:] for times in seconds.values())
        low, ratio, high = statistics.quantiles(t / c for t, c in zip(tpu, cpu, strict=True))
        scale = {"ms": 1e3, "us": 1e6}[workload.unit] / workload.units_per_round
        medians = " | ".join(
            f"{statistics.median(t) * scale:.1f} {workload.unit}" for t in (tpu, cpu)
        )
        spread = f"{ratio:.2f} ({low:.2f} to {high:.2f})"
        print(f"| {workload.name} | {medians} | {spread} | {seconds['tpu'][0]:.1f} s |")
    if fallbacks := torch.tpu.stats()["fallbacks"]:
        raise SystemExit(f"These ops ran on PyTorch's CPU kernels: {fallbacks}")


if __name__ == "__main__":
    main()
