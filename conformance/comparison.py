"""Compares what was seen on two devices, and tells rounding from a wrong answer."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


class MismatchError(Exception):
    pass


def is_inexact(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float | complex)


def distance(values: torch.Tensor, exact: torch.Tensor) -> float:
    """Return the largest error. A NaN that should not be there is an infinite one."""
    values = values.detach().to(exact.dtype)
    same = (values == exact) | (values.isnan() & exact.isnan())
    return (values - exact.detach()).abs().nan_to_num(torch.inf).masked_fill(same, 0).max().item()


def compare(
    actual: dict[str, Any],
    expected: dict[str, Any],
    dtype: torch.dtype,
    in_float64: Callable[[], dict[str, Any] | None],
) -> str | None:
    """Raise for a wrong answer, and return a description of any difference that is only rounding.

    A difference is rounding if we are at most twice as far as the CPU from what the CPU computes
    in float64. `in_float64` returns that, or None if there is no such result.
    """
    if actual["layout"] != expected["layout"]:
        raise MismatchError(f"layout is {actual['layout']}, not {expected['layout']}")
    if (advanced := actual.get("advanced")) != expected.get("advanced"):
        raise MismatchError(f"versions advance for tensors {advanced}, not {expected['advanced']}")
    if (warned := actual.get("warnings")) != expected.get("warnings"):
        raise MismatchError(f"warns {warned}, not {expected['warnings']}")
    rounding = None
    for part in [part for part in expected if part not in ("layout", "advanced", "warnings")]:
        pairs = zip(tree_leaves(actual.get(part)), tree_leaves(expected[part]), strict=True)
        for index, (ours, cpus) in enumerate(pairs):
            ours = ours.detach().cpu() if isinstance(ours, torch.Tensor) else ours
            loose = dtype == torch.float32 and is_inexact(cpus)
            tolerance: dict[str, Any] = {"rtol": 1e-4, "atol": 1e-4} if loose else {}
            try:
                torch.testing.assert_close(ours, cpus, equal_nan=True, **tolerance)
            except (AssertionError, TypeError) as error:
                reference = isinstance(cpus, torch.Tensor) and is_inexact(cpus) and in_float64()
                if not reference:
                    raise MismatchError(f"{part}: {error}") from None
                exact = tree_leaves(reference[part])[index]
                our_error, cpu_error = distance(ours, exact), distance(cpus, exact)
                errors = f"{part}: tpu is {our_error:.2g} from float64, and cpu is {cpu_error:.2g}"
                if our_error > 2 * cpu_error or our_error == torch.inf:
                    raise MismatchError(errors) from None
                rounding = rounding or errors
    return rounding
