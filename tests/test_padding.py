"""Sizes that change: the same answers as the CPU, from few programs."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from parity import assert_matches_cpu
from torch import nn
from transformers import Qwen3Config, Qwen3ForCausalLM

Padding = torch.tpu.Padding


def compiles_of(function, *arguments):
    torch.tpu.synchronize()
    before = torch.tpu.stats()["compiles"]
    function(*arguments)
    torch.tpu.synchronize()
    return torch.tpu.stats()["compiles"] - before


def attended(x):
    return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], is_causal=True)[:, 0]


# Each takes [batch, length, 6] and a weight, and gives the same shape.
STEPS = [
    # A saturated tanh would round to ties, which later steps break by position.
    lambda x, w: (x @ w / 8).tanh(),
    lambda x, w: x.softmax(1) + x.log_softmax(0),
    lambda x, w: x - x.mean((0, 1)) + x.var(1, keepdim=True),
    lambda x, w: x + x.amax(1, keepdim=True) - x.amin(0),
    lambda x, w: x * x.sigmoid().prod(1, keepdim=True) + x.logsumexp(0),
    lambda x, w: x.cumsum(1) / x.shape[1],
    lambda x, w: x.flip(0, 1) + x.roll(1, 1),
    lambda x, w: x.sort(1, descending=True).values,
    lambda x, w: x + x.topk(2, 1).values.sum(1, keepdim=True),
    lambda x, w: x + x.gather(1, x.argmax(1, keepdim=True)) + x.argmin(0) / 8,
    lambda x, w: torch.cat([x[:, -2:], x, x[:, :1]], 1)[:, 1:-2],
    lambda x, w: x.transpose(0, 1).reshape(x.shape),
    lambda x, w: x.flatten().flip(0).view_as(x),
    lambda x, w: F.layer_norm(x.flatten(0, 1), [6], w[0]).view_as(x),
    lambda x, w: F.batch_norm(x.mT, None, None, w[0], training=True).mT,
    lambda x, w: F.conv1d(x.mT, w[..., None].expand(6, 6, 3) / 3, padding=1).mT,
    lambda x, w: F.max_pool1d(x.mT, 3, 1, 1).mT + F.avg_pool1d(x.mT, 3, 1, 1).mT,
    lambda x, w: F.pad(x, [0, 0, 2, 0], value=1.0)[:, :-2],
    lambda x, w: (x @ x.mT).tril() @ x / 16,
    lambda x, w: attended(x),
    lambda x, w: x + F.embedding(x.argmax(2), w),
    lambda x, w: x + F.cross_entropy(x.flatten(0, 1), (x @ w).argmax(2).flatten()),
    lambda x, w: x + x[x[..., 0] >= x[..., 0].mean()].mean(0),
    lambda x, w: x.index_add(1, torch.arange(x.shape[1], device=x.device) // 2, x),
    lambda x, w: x + (x > 0).sum(1, keepdim=True) / 8 + (x > 2).any(0) + (x < 2).all(),
    lambda x, w: x.slice_scatter(x[:, 1:].sin(), 1, 0, -1),
    lambda x, w: x + torch.fft.fft(x, dim=1).real / x.shape[1],
]


@pytest.mark.parametrize(
    "seed", [*range(9), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(9, 90))]
)
@pytest.mark.usefixtures("first_sizes")
def test_random_programs_at_changing_sizes_never_read_their_padding(seed):
    draw = random.Random(seed)
    # Each run of nine seeds uses every step.
    steps = random.Random(seed // 9).sample(STEPS, len(STEPS))[seed % 9 :: 9]

    def program(x, w):
        for step in steps:
            x = step(x, w)
        return x

    # An input with a gradient looks like a weight, so the first sizes run exactly.
    padded_runs = 0
    for _ in range(20):
        x = torch.randn(draw.randint(2, 7), draw.randint(3, 15), 6)
        with torch.tpu.padding(Padding.POISON), torch.tpu.capture_programs() as programs:
            assert_matches_cpu(program, x, torch.randn(6, 6), gradients=True, rtol=1e-3, atol=1e-3)
        padded_runs += any(program.padded_rules for program in programs)
        if padded_runs == 3:
            break
    assert padded_runs == 3


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.rand_like(x) + torch.randn_like(x),
        lambda x: F.dropout(x, 0.5),
        lambda x: torch.multinomial(x, 2),
        lambda x: torch.randperm(x.shape[1], device=x.device),
    ],
)
def test_padding_changes_no_random_draw(draw):
    def drawn(mode):
        torch.manual_seed(0)
        with torch.tpu.padding(mode):
            return draw(torch.ones(3, 5).to("tpu")).cpu()

    torch.testing.assert_close(drawn(Padding.FORCE), drawn(Padding.OFF), rtol=0, atol=0)


def test_an_index_into_the_padding_raises_and_one_in_the_padding_does_not():
    with torch.tpu.padding(Padding.FORCE):
        x = torch.arange(5.0).to("tpu")
        assert x[torch.tensor([-1, 0, 4]).to("tpu")].tolist() == [4, 0, 4]
        with pytest.raises(IndexError, match="index"):
            x[torch.tensor([0, 5, 1]).to("tpu")].tolist()


@pytest.mark.usefixtures("first_sizes")
def test_tokens_routed_to_an_expert_compile_once_for_each_bucket():
    expert = nn.Linear(7, 7)

    def routed(x, weight):
        chosen = (x[:, 0] > 0).nonzero()[:, 0]
        return x.index_add(0, chosen, F.linear(x[chosen], weight).relu())

    def route(count):
        x = torch.rand(40, 7) + 0.1
        x[count:, 0] = -1
        assert_matches_cpu(routed, x, expert.weight.detach(), gradients=True)

    compiles = [compiles_of(route, count) for count in (20, 27, 25, 17, 31, 22, 29, 18)]
    assert sum(compiles[3:]) == 0


@pytest.mark.usefixtures("first_sizes")
def test_a_size_with_no_padding_rule_leaves_the_rest_of_its_program_padded():
    def run(length):
        x = torch.randn(3, length)
        assert_matches_cpu(lambda x: torch.fft.fft(x.cos().cumsum(1)).abs().softmax(1), x)

    for length in (17, 18, 19, 21):
        run(length)
    with torch.tpu.capture_programs() as programs:
        # One is the FFT. The others take the padding from its operand, and give it to its result.
        assert compiles_of(run, 20) == 3
    assert {"cumsum", "_softmax"} <= {rule for p in programs for rule in p.padded_rules}


@pytest.mark.usefixtures("first_sizes")
def test_sizes_that_recur_in_every_step_stay_exact():
    with torch.tpu.capture_programs() as programs:
        for _ in range(4):
            sum(torch.ones(size, device="tpu").sinh().sum() for size in (9, 13, 21)).item()
    assert not any(program.padded_rules for program in programs)


@pytest.mark.usefixtures("first_sizes")
def test_a_size_regains_its_exact_program_after_sixteen_steps():
    def is_padded(size):
        with torch.tpu.capture_programs() as programs:
            assert torch.ones(size, device="tpu").acosh().exp().sum().item() == size
        return bool(programs[0].padded_rules)

    assert [is_padded(size) for size in [9, *[13] * 18]] == [False, *[True] * 16, False, False]


@pytest.mark.usefixtures("first_sizes")
def test_a_growing_tensor_is_appended_to_in_place():
    cache = torch.zeros(2, 17, 5).to("tpu")
    for step in range(10):
        with torch.tpu.capture_programs() as programs:
            cache = torch.cat([cache, torch.full((2, 1, 5), step).to("tpu")], 1)
    assert "tensor<2x32x5xf32> {tf.aliasing_output" in programs[0].stablehlo
    assert "concatenate" not in programs[0].stablehlo
    assert cache[1, 17:, 0].tolist() == list(range(10))


def qwen(layers=2):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 16, "vocab_size": 200}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return Qwen3ForCausalLM(Qwen3Config(num_hidden_layers=layers, **sizes, **heads))


@pytest.mark.slow
@pytest.mark.usefixtures("first_sizes")
def test_ragged_batches_compile_as_much_over_120_batches_as_over_60():
    model, draw = qwen(), random.Random(0)
    batches = [torch.randint(20, (4, draw.randint(20, 120))) for _ in range(120)]

    def train(device):
        trained = copy.deepcopy(model).to(device)
        optimizer, losses, compiles = torch.optim.AdamW(trained.parameters()), [], []
        for batch in batches:
            batch = batch.to(device)
            loss = trained(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            compiles.append(torch.tpu.stats()["compiles"])
        return losses, compiles

    losses, compiles = train("tpu")
    assert compiles[119] == compiles[59]
    torch.testing.assert_close(losses, train("cpu")[0], rtol=0, atol=1e-3)


@pytest.mark.usefixtures("first_sizes")
def test_a_short_last_batch_and_evaluation_compile_only_in_the_first_epoch():
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)]
    model = nn.Sequential(*layers).to("tpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def losses(count, batch):
        for x in torch.randn(count, 1, 6, 6).split(batch):
            yield F.cross_entropy(model(x.to("tpu")), torch.randint(3, (len(x),)).to("tpu"))

    def epoch():
        model.train()
        for loss in losses(67, 12):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            assert sum(loss.item() for loss in losses(45, 20)) > 0

    first, *later = [compiles_of(epoch) for _ in range(20)]
    assert (first > 0, sum(later)) == (True, 0)


def generated(model, length, tokens, **options):
    prompt = torch.randint(200, (1, length), generator=torch.Generator().manual_seed(length))
    prompt = prompt.to(model.device)
    options |= {"max_new_tokens": tokens, "attention_mask": torch.ones_like(prompt)}
    return model.generate(prompt, **options).tolist()


@pytest.mark.usefixtures("first_sizes")
def test_generate_compiles_for_each_bucket_and_not_for_each_length():
    on_cpu = qwen(layers=3).eval()
    model = copy.deepcopy(on_cpu).to("tpu")
    for length in (9, 12, 14):
        generated(model, length, 32)
    assert compiles_of(generated, model, 11, 32) == 0
    # The cache has had room for 128 tokens. It now passes through 256 and 512.
    for_one_bucket = compiles_of(generated, model, 11, 200)
    assert 0 < compiles_of(generated, model, 11, 256) <= for_one_bucket
    assert generated(model, 13, 256) == generated(on_cpu, 13, 256)


@pytest.mark.usefixtures("first_sizes")
def test_sampling_compiles_nothing_for_new_settings():
    model = qwen(layers=1).eval().to("tpu")

    def sample(length, temperature, top_p, penalty):
        options = {"temperature": temperature, "top_p": top_p, "repetition_penalty": penalty}
        generated(model, length, 12, do_sample=True, top_k=20, **options)

    for length in (17, 19, 18):
        sample(length, 0.7, 0.9, 1.2)
    assert compiles_of(sample, 20, 1.3, 0.8, 1.1) == 0
