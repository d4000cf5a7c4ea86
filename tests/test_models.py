import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import torchvision
from gpt import GPT, Config, train_step
from parity import run_script
from transformers import AutoModelForCausalLM, AutoTokenizer

SMALL = Config(layers=2, width=32, heads=2, length=16, vocabulary=64)


def gpt_losses(model, batches, device):
    model = copy.deepcopy(model).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    return torch.stack([train_step(model, optimizer, batch.to(device)) for batch in batches]).cpu()


def test_gpt_follows_the_cpu_for_ten_steps():
    config = Config()
    # Only a few tokens occur, so there is something to learn.
    model, batches = GPT(config), torch.randint(50, (10, 8, config.length + 1))
    expected = gpt_losses(model, batches, "cpu")
    assert expected[-1] < expected[0] - 1
    torch.testing.assert_close(gpt_losses(model, batches, "tpu"), expected, rtol=0, atol=5e-3)


def train_resnet(model, images, labels, device):
    model = copy.deepcopy(model).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, {name: value.cpu() for name, value in model.state_dict().items()}


def test_resnet_follows_the_cpu_for_four_steps():
    model = torchvision.models.resnet18(num_classes=10)
    train = functools.partial(train_resnet, model, torch.randn(8, 3, 96, 96), torch.arange(8))
    expected = train("cpu")
    assert expected[0][-1] < expected[0][0] - 1
    torch.testing.assert_close(train("tpu"), expected, rtol=0, atol=5e-3)


def test_smollm_generates_the_same_tokens_as_the_cpu():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(name).apply_chat_template(
        [{"role": "user", "content": "Why is the sky blue?"}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    )
    expected = model.generate(**prompt, max_new_tokens=6)
    actual = model.to("tpu").generate(**prompt.to("tpu"), max_new_tokens=6)
    assert actual.is_tpu
    assert actual.tolist() == expected.tolist()
    assert model.lm_head.weight is model.get_input_embeddings().weight


@pytest.mark.parametrize("reads", ["every step", "now and then", "never"])
@pytest.mark.parametrize(
    "config",
    [SMALL, Config(layers=7, width=16, heads=2, length=8, vocabulary=32, dropout=0.1)],
    ids=["one program a pass", "several programs a pass"],
)
@pytest.mark.usefixtures("first_sizes")
def test_a_training_loop_compiles_nothing_after_its_third_step(config, reads):
    model = GPT(config).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0)
    rates = [0.0, 1e-3, 1e-2, 0.9, 0.999, 1.0, 1e-8, 0.0]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rates[step % len(rates)])
    data = torch.randint(config.vocabulary, (12, 2, config.length + 1)).to("tpu")

    def train(steps):
        for step in steps:
            loss = train_step(model, optimizer, data[step])
            schedule.step()
            if reads == "every step" or (reads == "now and then" and step % 5 == 4):
                assert "tensor" in repr(loss)

    train(range(3))
    torch.tpu.reset_stats()
    with torch.tpu.explain() as report:
        train(range(3, 12))
    assert torch.tpu.stats()["launches"] >= 9
    # A model of other sizes in an earlier test leaves this one padded at first. Settling takes more
    # steps than are run here, so no compile of that kind can be this loop's own doing.
    settling = sum(entry.count for entry in report.entries if "have settled" in entry.cause)
    assert torch.tpu.stats()["compiles"] <= settling


@pytest.mark.slow
def test_resident_memory_is_flat_from_step_100_to_step_1000():
    result = run_script(
        f"""
        import resource, sys, torch
        sys.path.insert(0, "examples")
        from gpt import GPT, Config, train_step

        model = GPT({SMALL}).to("tpu")
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(1, 1001):
            train_step(model, optimizer, torch.randint(64, (8, 17)).to("tpu"))
            if step in (100, 1000):
                torch.tpu.synchronize()
                print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize())
        """
    )
    early, late = map(int, result.stdout.split())
    # Losing one set of gradients a step would add 100 MB.
    assert late - early < 8e6


@pytest.mark.usefixtures("unpadded")
def test_the_gpt_step_compiles_for_a_v6e():
    config = Config()
    model = GPT(config).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.tpu.capture_programs() as programs:
        for _ in range(2):
            train_step(model, optimizer, torch.randint(50, (8, config.length + 1)).to("tpu"))
    costs = [program.compile_for("v6e:1x1") for program in programs]
    assert all(cost.code_bytes > 0 and cost.cycles > 0 for cost in costs)
    # The optimizer updates each parameter and both of its moments in place.
    parameter_bytes = sum(parameter.nbytes for parameter in model.parameters())
    assert (
        sum(c.aliased_bytes * p.launches for c, p in zip(costs, programs, strict=True))
        >= 3 * parameter_bytes
    )
    with pytest.raises(RuntimeError, match="v6e:1x1"):
        programs[0].compile_for("v99")
