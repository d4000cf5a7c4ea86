"""Draws follow their distributions. Seeds are fixed, so each run gives the same verdict."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.special import gammainc, gammaincc, ndtr

COUNT = 20_000
# A true distribution is this far from its sample once in 10^4 (Dvoretzky-Kiefer-Wolfowitz).
LIMIT = math.sqrt(math.log(2e4) / (2 * COUNT))


def assert_follows(draws, cdf, *, discrete=False):
    values, counts = draws.cpu().double().unique(return_counts=True)
    assert counts.sum() == COUNT
    through = counts.cumsum(0) / COUNT
    assert (through - cdf(values)).abs().max() < LIMIT
    assert (through - counts / COUNT - cdf(values - int(discrete))).abs().max() < LIMIT


def cdf_of(masses):
    sums = F.pad(masses.cumsum(0), (1, 0)) / masses.sum()
    return lambda k: sums[k.long() + 1]


def blank(dtype=torch.float32):
    return torch.empty(COUNT, dtype=dtype, device="tpu")


def rows(*parameters):
    return torch.tensor(parameters)[:, None].repeat(1, COUNT).to("tpu")


CONTINUOUS = {
    "uniform": (lambda x: x.uniform_(-1, 3), lambda x: (x + 1) / 4),
    "normal": (lambda x: x.normal_(2, 3), lambda x: ndtr((x - 2) / 3)),
    "log_normal": (lambda x: x.log_normal_(1, 0.5), lambda x: ndtr((x.log() - 1) / 0.5)),
    "exponential": (lambda x: x.exponential_(2), lambda x: 1 - (-2 * x).exp()),
    "cauchy": (lambda x: x.cauchy_(1, 2), lambda x: 0.5 + ((x - 1) / 2).atan() / math.pi),
    "rrelu": (lambda x: -F.rrelu(x.fill_(-1), 0.25, 0.75, training=True), lambda x: 2 * x - 0.5),
}
DISCRETE = {
    "geometric": (lambda x: x.geometric_(0.2), lambda k: 1 - 0.8**k),
    "bernoulli": (lambda x: x.bernoulli_(0.3), cdf_of(torch.tensor([0.7, 0.3]))),
    "random": (lambda x: x.random_(-3, 7), lambda k: (k + 4) / 10),
    "dropout": (lambda x: F.dropout(x.fill_(0.75), 0.25), cdf_of(torch.tensor([0.25, 0.75]))),
}


@pytest.mark.parametrize("name", [*CONTINUOUS, *DISCRETE])
def test_distribution_with_number_parameters(name):
    draw, cdf = (CONTINUOUS | DISCRETE)[name]
    assert_follows(draw(blank()), cdf, discrete=name in DISCRETE)


def test_normal_in_double_precision():
    draws = blank(torch.float64).normal_().cpu()
    assert_follows(draws, ndtr)
    assert (draws != draws.float()).all()


def test_poisson():
    rates = [0.0, 0.3, 9.9, 10.0, 75.0, 1e6]
    draws = torch.poisson(rows(*rates)).cpu()
    assert not draws[0].any()
    for rate, row in zip(rates[1:], draws[1:], strict=True):
        rate = torch.tensor(rate).double()
        assert_follows(row, lambda k, rate=rate: gammaincc(k + 1, rate), discrete=True)


def test_binomial():
    cases = [(1.0, 0.3), (19.0, 0.5), (20.0, 0.5), (1000.0, 0.002), (300.0, 0.9), (1e5, 0.4)]
    counts, chances = zip(*cases, (7.0, 0.0), (7.0, 1.0), (0.0, 0.5), strict=True)
    draws = torch.binomial(rows(*counts), rows(*chances)).cpu()
    assert torch.equal(draws[-3:], rows(0.0, 7.0, 0.0).cpu())
    for (n, p), row in zip(cases, draws[:-3], strict=True):
        law = torch.distributions.Binomial(n, torch.tensor(p).double())
        assert_follows(row, cdf_of(law.log_prob(torch.arange(n + 1).double()).exp()), discrete=True)


def test_gamma():
    shapes = [0.1, 0.9, 1.0, 4.5, 1e5]
    for shape, row in zip(shapes, torch._standard_gamma(rows(*shapes)).cpu(), strict=True):
        assert_follows(row, lambda x, shape=shape: gammainc(torch.tensor(shape).double(), x))


def test_dirichlet():
    draws = torch._sample_dirichlet(rows(1.0, 0.5, 2.5).T).cpu()
    torch.testing.assert_close(draws.sum(1), torch.ones(COUNT))
    assert_follows(draws[:, 0], lambda x: 1 - (1 - x) ** 3)


WEIGHTS = torch.tensor([0.0, 3.0, 0.0, 1.0, 2.0, 4.0, 0.0])


def test_multinomial_with_replacement():
    weights = torch.stack([WEIGHTS, WEIGHTS.roll(1), WEIGHTS.roll(-1)])
    draws = torch.multinomial(weights.to("tpu"), COUNT, replacement=True).cpu()
    for row, masses in zip(draws, weights, strict=True):
        assert masses[row].all()
        assert_follows(row, cdf_of(masses), discrete=True)


@pytest.mark.parametrize("count", [1, 4])
def test_multinomial_without_replacement(count):
    draws = torch.multinomial(WEIGHTS.repeat(COUNT, 1).to("tpu"), count).cpu()
    assert WEIGHTS[draws].all()
    assert draws.sort().values.diff().all()
    assert_follows(draws[:, 0], cdf_of(WEIGHTS), discrete=True)
    if count > 1:
        odds = WEIGHTS / (WEIGHTS.sum() - WEIGHTS)
        assert_follows(draws[:, 1], cdf_of(WEIGHTS * (odds.sum() - odds)), discrete=True)


def test_randperm_is_an_unordered_permutation():
    order = torch.randperm(COUNT, device="tpu").cpu()
    assert torch.equal(order.sort().values, torch.arange(COUNT))
    # Neighbours rise half of the time, with a variance of n/12.
    assert abs((order.diff() > 0).sum() - COUNT / 2) < 4 * math.sqrt(COUNT / 12)


def test_negative_rate_raises():
    with pytest.raises(RuntimeError, match="Poisson rate"):
        torch.poisson(rows(-1.0)).cpu()


CONCENTRATIONS = torch.tensor([0.03, 0.3, 1, 2.5, 9, 60, 3000], dtype=torch.float64)


def test_the_gradient_of_a_gamma_sample_is_that_of_its_quantile():
    alpha = CONCENTRATIONS.repeat(40)
    x, step = torch._standard_gamma(alpha).clamp(min=1e-30), 1e-5 * alpha.sqrt().minimum(alpha)
    rise = (torch.igamma(alpha + step, x) - torch.igamma(alpha - step, x)) / (2 * step)
    exact = -rise / torch.distributions.Gamma(alpha, 1).log_prob(x).exp()
    for dtype in (torch.float32, torch.float64):
        ours = torch._standard_gamma_grad(alpha.to("tpu", dtype), x.to("tpu", dtype))
        torch.testing.assert_close(ours.cpu().double(), exact, rtol=3e-4, atol=0)


def test_the_gradient_of_a_beta_sample_is_that_of_its_quantile():
    from scipy import stats

    alpha, beta = torch.cartesian_prod(CONCENTRATIONS, CONCENTRATIONS).repeat(8, 1).T
    x = torch.distributions.Beta(alpha, beta).sample().clamp(1e-30, 1 - 1e-9)
    step = 1e-5 * alpha.sqrt().minimum(alpha)
    rise = torch.tensor(
        stats.beta.cdf(x, alpha + step, beta) - stats.beta.cdf(x, alpha - step, beta)
    )
    exact = -rise / (2 * step) / torch.tensor(stats.beta.pdf(x, alpha, beta)) / (1 - x)
    ours = torch._dirichlet_grad(x.tpu(), alpha.tpu(), (alpha + beta).tpu())
    torch.testing.assert_close(ours.cpu(), exact, rtol=3e-4, atol=0)


def test_the_mean_of_reparameterised_samples_has_the_gradient_of_the_mean():
    alpha = torch.tensor([0.5, 2, 4], device="tpu", requires_grad=True)
    for family in (torch.distributions.Dirichlet(alpha), torch.distributions.Gamma(alpha, 2)):
        sampled = torch.autograd.grad(
            family.rsample((20000,))[:, 0].mean(), alpha, retain_graph=True
        )
        exact = torch.autograd.grad(family.mean[0], alpha)
        torch.testing.assert_close(sampled, exact, rtol=0.05, atol=0)
