import torch

from conformance.properties import defines


@defines("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
@defines("aten.resize_")
def values_only_if_filled(sample, result):
    return result if torch.are_deterministic_algorithms_enabled() else ()
