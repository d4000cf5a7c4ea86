"""Random entries. The devices draw different numbers, but must draw them from the same support.

The distributions themselves are tested in tests/test_distributions.py.
"""

import math

import torch

from conformance.properties import defines

# A normal draw lies further out than this once in 10^12.
MOST_DEVIATIONS = 7
# The negative of SELU's limit, to which alpha dropout sets what it drops.
SATURATION = 1.7580993408473766


def on_host(value):
    """Return a number or a real tensor as a float64 CPU tensor."""
    return torch.as_tensor(value).detach().cpu().double()


def parts(result):
    return on_host(torch.view_as_real(result) if result.is_complex() else result)


def varies(draws):
    """Few draws may all be equal by chance."""
    return draws.numel() < 100 or bool(draws.min() < draws.max())


def within(draws, low, high):
    return (draws >= low) & (draws < high), varies(draws)


def near(draws, mean, std):
    rounding = 2**-7 * draws.abs()
    return (draws - on_host(mean)).abs() <= MOST_DEVIATIONS * on_host(std) + rounding, varies(draws)


@defines("rand_like")
def in_unit_interval(sample, result):
    return within(parts(result), 0, 1)


@defines("uniform")
def in_interval(sample, result):
    return within(parts(result), *sample.args)


@defines("randint", "randint_like")
def whole_and_in_range(sample, result):
    bounds = [0, *(arg for arg in (sample.input, *sample.args) if isinstance(arg, int))]
    draws = on_host(result)
    return within(draws, *bounds[-2:]), draws == draws.floor()


@defines("randn", "randn_like")
def near_zero(sample, result):
    return near(parts(result), 0, 1)


@defines("normal")
def near_first_argument(sample, result):
    # The product carries the gradient, which is zero.
    return near(parts(result), sample.input, sample.args[0]), result * 0


@defines("normal.number_mean")
def near_second_argument(sample, result):
    return near(parts(result), sample.args[0], sample.input), result * 0


@defines("normal.in_place")
def near_mean(sample, result):
    return near(parts(result), *sample.args)


@defines("log_normal")
def logarithm_near_mean(sample, result):
    return near(on_host(result).log(), *sample.args)


@defines("exponential")
def positive(sample, result):
    return within(on_host(result), math.ulp(0), MOST_DEVIATIONS**2 / sample.args[0])


@defines("cauchy")
def centred_on_median(sample, result):
    median, scale = sample.args
    draws = on_host(result)
    error = math.pi * scale / (2 * math.sqrt(draws.numel()))
    return near(draws.median(), median, error), draws.isfinite(), varies(draws)


@defines("geometric")
def count_of_trials(sample, result):
    draws = on_host(result)
    return within(draws, 1, MOST_DEVIATIONS**2 / sample.args[0]), draws == draws.floor()


@defines("bernoulli")
def possible_outcome(sample, result):
    draws, p = on_host(result), on_host(sample.input)
    return ((draws == 0) & (p < 1)) | ((draws == 1) & (p > 0)), result * 0


@defines("multinomial")
def possible_categories(sample, result):
    draws = result.cpu()
    distinct = draws.sort().values.diff() != 0
    return on_host(sample.input).gather(-1, draws) > 0, sample.kwargs.get("replacement") or distinct


def kept_or_dropped(result, kept, dropped, shared_dims):
    """Each element takes one of two values, and those that differ only in shared_dims the same one.

    Putting back what was dropped gives one answer, and one gradient if backward used the same mask.
    """
    values = on_host(result)
    from_kept, from_dropped = (values - on_host(kept)).abs(), (values - dropped).abs()
    slack = 4 * torch.finfo(result.dtype).eps * (values.abs() + 4 * abs(dropped))
    may_be_kept, may_be_dropped = from_kept <= slack, from_dropped <= slack
    if shared_dims:
        may_be_kept, may_be_dropped = may_be_kept.all(shared_dims), may_be_dropped.all(shared_dims)
    if not result.requires_grad:
        return may_be_kept | may_be_dropped
    was_dropped = (from_dropped < from_kept).to(result)
    return may_be_kept | may_be_dropped, result + was_dropped * (kept - dropped)


def dropout_property(first_shared_dim, *, alpha):
    def holds(sample, result):
        x, p = sample.input, sample.kwargs.get("p", 0.5)
        if p in (0, 1) or not sample.kwargs.get("training", not alpha):
            return result
        shared_dims = tuple(range(first_shared_dim(x.dim()), x.dim()))
        if not alpha:
            return kept_or_dropped(result, x / (1 - p), 0, shared_dims)
        scale = ((SATURATION**2 * p + 1) * (1 - p)) ** -0.5
        shift = scale * SATURATION * p
        return kept_or_dropped(result, scale * x + shift, shift - scale * SATURATION, shared_dims)

    return holds


defines("nn.functional.dropout")(dropout_property(lambda rank: rank, alpha=False))
defines("nn.functional.dropout2d")(dropout_property(lambda _: 2, alpha=False))
defines("nn.functional.dropout3d")(dropout_property(lambda rank: 1 + (rank == 5), alpha=False))
defines("nn.functional.alpha_dropout")(dropout_property(lambda rank: rank, alpha=True))
defines("nn.functional.feature_alpha_dropout.with_train")(dropout_property(lambda _: 2, alpha=True))


@defines("nn.functional.rrelu")
def slope_in_range(sample, result):
    if not sample.kwargs.get("training"):
        return result
    x = sample.input
    slopes = torch.where(x != 0, result / x, 0).detach()
    low, high = sample.kwargs["lower"], sample.kwargs["upper"]
    in_range = torch.where(x > 0, slopes == 1, (slopes >= low) & (slopes <= high))
    # The difference has no gradient if backward used the same slopes.
    return in_range, (result - slopes * x) if result.requires_grad else ()
