"""Made-up data."""

import itertools
from collections.abc import Iterator
from typing import Any


class SampleGenerator:
    """Gives the same batch again and again."""

    def __init__(self, data: Any, sample_count: int) -> None:
        self._data, self._count = data, sample_count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(self._data, self._count)
