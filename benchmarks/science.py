"""The workloads of speech and science: a long recurrent layer, and factorisations."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks.workloads import Round, Workload, Wrapper, trained, unwrapped


@dataclass(frozen=True, kw_only=True)
class LSTMTraining(Workload):
    width: int
    rate: float = 1e-2
    twin: str = "lstm"
    is_also_compiled: bool = False
    meets_inductor: bool = False

    def model(self) -> nn.LSTM:
        torch.manual_seed(0)
        return nn.LSTM(self.width, self.width)

    def batch(self) -> Tensor:
        torch.manual_seed(1)
        return torch.randn(400, 16, self.width)

    def start(self, device: str, wrap: Wrapper = unwrapped) -> Round:
        model, x = wrap(self.model().to(device)), self.batch().to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=self.rate)
        return trained(optimizer, lambda: model(x)[0].square().mean())


FACTORISATIONS: dict[str, Callable[[Tensor], tuple[Tensor, ...]]] = {
    "cholesky": lambda a: (torch.linalg.cholesky(a),),
    "solve": lambda a: (torch.linalg.solve(a, a),),
    "qr": torch.linalg.qr,
    "eigh": torch.linalg.eigh,
    "svd": torch.linalg.svd,
}


@dataclass(frozen=True, kw_only=True)
class Factorising(Workload):
    op: str
    sizes: tuple[int, ...]
    dtype: torch.dtype
    twin: str = ""
    rounds: int = 15

    def start(self, device: str, wrap: Wrapper = unwrapped) -> Round:
        torch.manual_seed(0)
        x, order = torch.randn(self.sizes, dtype=self.dtype), self.sizes[-1]
        a, factorise = (
            (x @ x.mT / order + torch.eye(order)).to(device),
            wrap(FACTORISATIONS[self.op]),
        )

        def run() -> Tensor:
            # A result that is not held would not be computed.
            results = factorise(a)
            # Its signs are free.
            return results[0][..., :1].abs().cpu()

        return run


WORKLOADS = [
    LSTMTraining(name=f"LSTM step, width {width}", width=width, rounds=rounds)
    for width, rounds in ((32, 40), (128, 20), (512, 8))
]
MATRICES = {
    "512 by 512, float32": ((512, 512), torch.float32),
    "512 by 512, float64": ((512, 512), torch.float64),
    "1,000 of 8 by 8": ((1000, 8, 8), torch.float32),
}
