"""Run a script that was written for CUDA or for PyTorch/XLA on tpu, with no edit."""

import argparse
import os
import signal
import sys
from pathlib import Path

from torchtpu import _aliases, _host


def _ranks(text: str) -> int:
    if text.strip().lower() == "all":
        return _host.ranks_for_host()
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number from 1 up nor 'all'")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--nproc", type=_ranks, metavar="N", help="start N ranks, or with 'all' one for each chip")
    add("-m", dest="is_module", action="store_true", help="the script is the name of a module")
    add("script", nargs=argparse.PARSER, help="the script, and then its own arguments")


def _run_ranks(count: int, arguments: list[str]) -> int:
    """torchrun runs in this process, since as a command it hides the status of a failed rank."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    on_loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = torchrun.parse_args(
        [f"--nproc-per-node={count}", *on_loopback, "--no-python", sys.executable]
    )
    # torchrun's parser would take some of the script's options for abbreviations of its own.
    options.training_script_args = ["-u", *arguments]
    try:
        torchrun.run(options)
    except ChildFailedError as error:
        # The ranks that torchrun stopped after the first failure say nothing of its cause.
        statuses = [failure.exitcode for failure in error.failures.values()]
        status: int = min(statuses, key=lambda each: (each == -signal.SIGTERM, each == 1))
        return status if status > 0 else 128 - status
    except SignalException as error:
        return 128 + error.sigval
    return 0


def run(options: argparse.Namespace) -> int:
    arguments = options.script[options.script[0] == "--" :]
    if not options.is_module and not Path(arguments[0]).exists():
        raise RuntimeError(f"there is no script {arguments[0]!r}")
    arguments = ["-m" if options.is_module else "--", *arguments]
    _aliases.pass_on()
    if options.nproc:
        return _run_ranks(options.nproc, arguments)
    os.execv(sys.executable, [sys.executable, *arguments])
