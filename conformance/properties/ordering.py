"""Entries that may return the index of any one of several equal elements."""

from conformance.properties import defines


def argument(sample, position, name, default):
    if len(sample.args) > position:
        return sample.args[position]
    return sample.kwargs.get(name, default)


def chosen_elements(source, dim, result):
    """Give the values, and say whether distinct indices lead to them."""
    values, indices = result
    if source.dim() == 0:
        return values, indices
    if indices.dim() < source.dim():
        values, indices = values.unsqueeze(dim), indices.unsqueeze(dim)
    found = source.gather(dim, indices)
    distinct = indices.sort(dim).values.diff(dim=dim) != 0
    # The gradient of this difference is zero only if that of the values goes to those indices.
    return values.detach(), found.detach(), distinct, values - found if values.requires_grad else 0


@defines("topk", "kthvalue")
def ranked(sample, result):
    return chosen_elements(sample.input, argument(sample, 1, "dim", -1), result)


@defines("mode")
def most_frequent(sample, result):
    return chosen_elements(sample.input, argument(sample, 0, "dim", -1), result)


@defines("sort")
def in_order(sample, result):
    if sample.kwargs.get("stable"):
        return result
    return chosen_elements(sample.input, argument(sample, 0, "dim", -1), result)


@defines("argsort")
def order(sample, indices):
    if sample.kwargs.get("stable"):
        return indices
    source, dim = sample.input.detach(), argument(sample, 0, "dim", -1)
    return chosen_elements(source, dim, (source.gather(dim, indices), indices))
