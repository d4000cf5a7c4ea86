"""Runs a script that is being planned. `torchtpu plan` starts this as a process of its own."""

import contextlib
import json
import os
import runpy
import shlex
import sys
import time
import traceback
from pathlib import Path
from typing import Any, TypedDict

import torch
from tqdm import tqdm

from torchtpu import _aliases, _sites
from torchtpu._commands import staging
from torchtpu._messages import PlanRequest, PlanStatus, Script
from torchtpu._runtime import aim, command

# The two processes exchange these files, in a scratch folder.
TASK, REPORTS = "task.json", "reports.json"


class Task(TypedDict):
    request: PlanRequest
    ranks: int
    """The size of the job that the script is told of."""
    arguments: list[str]
    dry: bool
    steps: int | None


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


def _await_reports() -> list[dict[str, Any]]:
    with tqdm(desc="Weighing programs", leave=False, disable=None, delay=1) as bar:
        while True:
            status: PlanStatus = command("poll_plan")
            if status["reports"] is not None:
                return status["reports"]
            bar.total = status["total"]
            bar.update(status["done"] - bar.n)
            time.sleep(0.05)


def _near(file: str, folder: Path) -> str:
    return file.removeprefix(f"{folder}{os.sep}")


def main(scratch: Path) -> None:
    task: Task = json.loads((scratch / TASK).read_text())
    os.environ["TORCH_TPU_BACKEND"] = "cpu"
    folder, job = Path.cwd(), staging.SimulatedJob(task["ranks"])
    if task["dry"]:
        staging.go_dry(scratch)
    if _aliases.is_asked_for(default="1"):
        torch.get_device_module("tpu").as_cuda()
    roles = staging.RoleTracker(task["steps"])
    aim.topology = next(
        each["topology"] for each in task["request"]["candidates"] if each["ranks"] == task["ranks"]
    )
    command("begin_plan")
    with _sites.watching():
        raised = _run_script(list(task["arguments"]))
    if raised and task["dry"]:
        print(f"torchtpu: {staging.DRY_LIMITS}", file=sys.stderr)
    script: Script = {
        "command": shlex.join(task["arguments"]),
        "dry": task["dry"],
        "raised": raised,
        "lines": [file and f"{_near(file, folder)}:{line}" for file, line in _sites.lines],
        "recomputing": {str(site): usual for site, usual in _sites.recomputing.items()},
        "parameter_dtypes": sorted(roles.dtypes),
        "ranks": job.size if job.is_joined else 1,
        "distributed": job.is_joined,
        "host_seconds": roles.host_seconds,
    }
    command("end_plan", request=task["request"], script=script)
    (scratch / REPORTS).write_text(json.dumps(_await_reports()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
