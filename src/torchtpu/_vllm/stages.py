"""Work of fixed sizes that is captured once, and then replayed with new inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtpu.tpu import graphs


class Stage:
    """A function of some tensors on the device. Calls give those their values, as NumPy arrays."""

    def __init__(self, function: Callable[..., Any], *blanks: np.ndarray, is_eager: bool) -> None:
        self._function, self._blanks, self._is_eager = function, blanks, is_eager
        self._inputs = [torch.from_numpy(blank).to("tpu") for blank in blanks]
        self._graph: graphs.TPUGraph | None = None
        self._outputs: Any = None

    def blanks(self) -> list[np.ndarray]:
        """Return inputs that ask for nothing, for the caller to fill."""
        return [blank.copy() for blank in self._blanks]

    def __call__(self, *values: np.ndarray) -> Any:
        for tensor, value in zip(self._inputs, values, strict=True):
            tensor.copy_(torch.from_numpy(value))
        if self._is_eager:
            return self._function(*self._inputs)
        if self._graph is None:
            with graphs.graph(graph := graphs.TPUGraph()):
                self._outputs = self._function(*self._inputs)
            self._graph = graph
        self._graph.replay()
        return self._outputs


def zeros(*sizes: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.zeros(sizes, dtype=dtype).to("tpu")
