"""On a TPU each read crosses PCIe, so a loop makes only those that its script asks for."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=50, num_hidden_layers=2, pad_token_id=3, **sizes)
    return hf.LlamaForCausalLM(config).to("tpu")


def reads_in(run):
    """Return how many reads the script asks for, and how many the plugin is asked for."""
    torch.tpu.synchronize()
    torch.tpu.reset_stats()
    run()
    torch.tpu.synchronize()
    stats = torch.tpu.stats()
    return stats["host_reads"], stats["downloads"]


@pytest.mark.parametrize("lengths", [(8, 8, 8, 8, 8), (19, 23, 27, 21, 30)], ids=str)
@pytest.mark.parametrize("made_on", ["cpu", "tpu"])
@pytest.mark.usefixtures("first_sizes")
def test_a_training_step_reads_nothing(lengths, made_on):
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters())

    def train(lengths):
        for length in lengths:
            tokens = torch.randint(50, (3, length), device=made_on).to("tpu")
            model(tokens, labels=tokens.masked_fill(tokens == 3, -100)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    train(lengths[:3])
    asked, made = reads_in(lambda: train(lengths[3:]))
    assert made == asked


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.usefixtures("first_sizes")
def test_generate_reads_no_more_than_the_checks_of_each_token(do_sample):
    model, prompt = llama(), torch.tensor([[5, 6, 7, 8]]).to("tpu")
    asked, made = reads_in(
        lambda: model.generate(prompt, min_new_tokens=20, max_new_tokens=20, do_sample=do_sample)
    )
    # One check is of the next token, and sampling checks its probabilities too.
    assert 20 <= asked <= made <= asked + 20 * (1 + do_sample)


@pytest.mark.usefixtures("unpadded")
def test_each_launch_with_a_check_in_doubt_costs_one_read_and_still_raises():
    table = torch.full((4,), -3)

    def look_up(*places):
        found = []
        for place in places:
            # Nothing is known of the bounds of a float.
            found.append(table.to("tpu")[torch.tensor([float(place)]).to("tpu").long()])
            torch.tpu.Event(enable_timing=True).record()  # This makes a launch of each.
        assert found[0].item() == table[0].item()

    assert reads_in(lambda: look_up(3, *range(4))) == (1, 6)
    with pytest.raises(IndexError):
        look_up(0, 4, 1)


def test_a_fault_reaches_work_that_ended_long_before_its_check_was_read():
    beside = torch.ones(1).to("tpu")
    total = torch.ones(4).to("tpu")[torch.tensor([9.0]).to("tpu").long()]
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    for _ in range(300_000):
        total = total + 1
        beside += 1
    with pytest.raises(IndexError):
        optimizer.step()
    with pytest.raises(IndexError):
        total.item()
    assert beside.item() == 1


@pytest.mark.parametrize(
    "spoil",
    [
        lambda tokens: tokens.add_(1),
        lambda tokens: tokens[1:].fill_(-1),
        lambda tokens: tokens.copy_(torch.tensor([0, 1, 5])),
        lambda tokens: tokens.view(torch.int32)[1].fill_(1),
        lambda tokens: tokens.mul_(1 << 62),
        lambda tokens: tokens.index_add_(0, tokens.new_full((1,), 2), tokens.new_ones(1)),
    ],
)
@pytest.mark.usefixtures("unpadded")
def test_indices_that_were_in_range_are_checked_once_they_change(spoil):
    weight = torch.nn.Parameter(torch.ones(5, 2).to("tpu"))
    optimizer, tokens = torch.optim.SGD([weight], lr=1), torch.tensor([0, 1, 4]).to("tpu")

    def step():
        optimizer.zero_grad()
        F.embedding(tokens, weight).sum().backward()
        optimizer.step()

    assert reads_in(step) == (0, 0)
    before = weight.tolist()
    spoil(tokens)
    with pytest.raises(IndexError):
        step()
    assert weight.tolist() == before


@pytest.mark.usefixtures("unpadded")
def test_a_step_reads_the_checks_of_both_passes():
    weight = torch.nn.Parameter(torch.ones(5, 2).to("tpu"))
    optimizer, places = torch.optim.SGD([weight], lr=1), torch.tensor([0.0, 3.0]).to("tpu")

    def step():
        rows = weight[places.long()]
        torch.tpu.Event(enable_timing=True).record()  # This makes a launch of each pass.
        rows.sum().backward()
        optimizer.step()

    assert reads_in(step) == (0, 2)


@pytest.mark.usefixtures("first_sizes")
def test_padding_changes_with_no_read():
    def grow():
        rows = torch.ones(1, 3).to("tpu")
        for _ in range(70):
            rows = torch.cat([rows * 1, rows[-1:] + 1])
            assert rows.sum().item() == 3 * len(rows) * (len(rows) + 1) / 2

    assert reads_in(grow) == (70, 70)


@pytest.mark.usefixtures("first_sizes")
def test_large_batches_are_read_back_for_their_padding_only_once():
    def add_up(lengths):
        for length in lengths:
            assert torch.ones(length, 7, 1000).to("tpu").square().sum().item() == 7000 * length

    add_up((19, 23, 27))
    assert reads_in(lambda: add_up((21, 30, 25))) == (3, 3)
    assert torch.tpu.stats()["compiles"] == 0
