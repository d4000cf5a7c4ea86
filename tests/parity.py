"""Compares a function on `tpu` with the same function on `cpu`."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def _run(function, inputs, device, gradients):
    def move(tensor):
        tensor = tensor.to(device, copy=True)
        return tensor.requires_grad_(gradients and tensor.is_floating_point())

    inputs = tree_map_only(torch.Tensor, move, inputs)
    result = function(*inputs)
    grads = ()
    if gradients:
        outputs, leaves = (
            [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and t.requires_grad]
            for tree in (result, inputs)
        )
        generator = torch.Generator().manual_seed(1)
        weights = [torch.randn(t.shape, generator=generator).to(t) for t in outputs]
        grads = torch.autograd.grad(outputs, leaves, weights, allow_unused=True)
    return tree_map_only(torch.Tensor, lambda t: t.detach().cpu(), (result, inputs, grads))


def assert_matches_cpu(function, *inputs, gradients=False, **tolerance):
    """Compare results, inputs after the call and, if asked, gradients. Inputs are CPU tensors."""
    expected = _run(function, inputs, "cpu", gradients)
    actual = _run(function, inputs, "tpu", gradients)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)


def assert_raises_as_cpu(function, *inputs):
    """The call itself must raise, with the type that it raises on the CPU."""
    with pytest.raises(Exception) as expected:  # noqa: PT011
        function(*tree_map_only(torch.Tensor, torch.clone, inputs))
    moved = tree_map_only(torch.Tensor, lambda t: t.to("tpu"), inputs)
    with pytest.raises(expected.type) as actual:
        function(*moved)
    assert actual.type is expected.type
    assert "TORCH_TPU_FALLBACK" not in str(actual.value)


def run_python(*arguments, cwd=None, timeout=900, **environment):
    """Run Python in a new process, with none of this one's settings for the device."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("TORCH_TPU_")}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**inherited, "TORCH_TPU_CACHE_DIR": "off", "GLOO_SOCKET_IFNAME": "lo", **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def run_script(script, **environment):
    return run_python("-c", textwrap.dedent(script), **environment)


def torchrun(count, *arguments, **environment):
    on_loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={count}", *on_loopback]
    return run_python(*launcher, *arguments, TORCH_TPU_FALLBACK="error", **environment)


def follow_the_tutorial(commands, path, folder):
    """Save each script and run each command. What the page then shows must have been printed."""
    page = (Path(__file__).parent.parent / "docs/tutorial.md").read_text()
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TORCH_TPU_")}
    environment |= {"PATH": f"{commands}:{path}", "GLOO_SOCKET_IFNAME": "lo"}
    environment["TORCH_TPU_CACHE_DIR"] = str(folder / "cache")
    outputs = []
    for kind, text in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if kind == "python":
            (folder / text.split()[1]).write_text(text)
        elif kind == "sh":
            shell = ["/bin/sh", "-ec", text]
            outputs.append(subprocess.check_output(shell, cwd=folder, env=environment, text=True))
        else:
            assert text.strip() in outputs[-1]
    alone, _, mended, _, on_two_ranks = outputs
    assert re.findall(r"(\d+) x read", mended) == ["1"]
    assert [alone, on_two_ranks] == [re.search(r"\)  # (.*\n)", page)[1]] * 2
    assert (folder / "plan.html").exists()
