"""Say whether a script compiles and fits on a TPU, on a machine that has none."""

import argparse
import contextlib
import json
import os
import runpy
import shlex
import sys
import time
import traceback
from pathlib import Path

import torch
from tqdm import tqdm

from torchtpu import _sites
from torchtpu._commands import staging
from torchtpu._messages import PlanStatus, Script
from torchtpu._runtime import ask, command


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _output(text: str) -> Path:
    """The script may change the working folder, and may run for long before this is written."""
    path = Path(text).absolute()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a folder that exists")
    return path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tpu", required=True, help="such as v6e-8, v5litepod-4, v5p-8, tpu7x-8 or v6e:2x4")
    add("--dry", action="store_true", help="compute nothing, so the model need not fit here")
    add("--steps", type=_positive, metavar="N", help="stop after N optimizer steps")
    add("--json", type=_output, metavar="FILE", help="write the plan as JSON")
    add("--html", type=_output, metavar="FILE", help="write the plan as a page, with a plot")
    add("script", nargs=argparse.PARSER, help="the script, and then its own arguments")


def _run_script(arguments: list[str]) -> bool:
    """Run it as `python` would, and return whether it failed."""
    sys.argv = arguments
    sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
    try:
        with contextlib.suppress(staging.EnoughSteps):
            # Its globals hold tensors whose work may still be pending.
            _globals = runpy.run_path(arguments[0], run_name="__main__")
        torch.accelerator.synchronize()
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
        return bool(ending.code)
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != arguments[0]:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return True
    return False


def _await_report() -> PlanStatus:
    status: PlanStatus = command("poll_plan")
    with tqdm(total=status["total"], desc="Compiling", leave=False, disable=None) as bar:
        while status["report"] is None:
            time.sleep(0.1)
            status = command("poll_plan")
            bar.update(status["done"] - bar.n)
    return status


def run(options: argparse.Namespace) -> int:
    arguments = options.script[options.script[0] == "--" :]
    if not Path(arguments[0]).is_file():
        raise RuntimeError(f"there is no script {arguments[0]!r}")
    os.environ["TORCH_TPU_BACKEND"] = "cpu"
    folder, ranks = Path.cwd(), ask("prepare_plan", tpu=options.tpu)
    job, roles = staging.SimulatedJob(ranks), staging.RoleTracker(options.steps)
    if options.dry:
        staging.go_dry()
    command("begin_plan")
    with _sites.watching():
        raised = _run_script(list(arguments))
    script: Script = {
        "command": shlex.join(arguments),
        "dry": options.dry,
        "raised": raised,
        "lines": [file and f"{_near(file, folder)}:{line}" for file, line in _sites.lines],
        "parameter_dtypes": sorted(roles.dtypes),
        "ranks": ranks if job.is_joined else 1,
    }
    command("end_plan", tpu=options.tpu, script=script)
    status = _await_report()
    print(status["text"])
    if options.json:
        report: dict[str, object] = {
            key: [] if value is None else value for key, value in (status["report"] or {}).items()
        }
        options.json.write_text(json.dumps(report, indent=1) + "\n")
    if options.html:
        options.html.write_text(status["html"], encoding="utf-8")
    return int(not status["passes"])


def _near(file: str, folder: Path) -> str:
    return file.removeprefix(f"{folder}{os.sep}")
