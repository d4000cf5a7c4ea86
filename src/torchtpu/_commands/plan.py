"""Say whether a script fits on a TPU, how fast it runs and what it costs, with no TPU at hand."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchtpu._commands import hub_cache, hub_relay, landlock, rehearsal, seccomp, served, staging
from torchtpu._messages import PlanRequest, Presentation
from torchtpu._runtime import ask


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _keyword(text: str) -> str:
    return text.strip().lower()


def _output(text: str) -> Path:
    """The script may run for long before this is written."""
    path = Path(text).absolute()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a folder that exists")
    return path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tpu", required=True, help="such as v6e-8, v5p-8 or v6e:2x4, or several as v5e-8,v6e-8")
    add("--dry", action="store_true", help="compute nothing, and change none of your files")
    add("--steps", type=_positive, metavar="N", help="stop after N optimizer steps")
    add("--price", action="append", metavar="SLICE=DOLLARS_PER_HOUR", help="may be repeated")
    add("--estimator", default="", help="model or libtpu; default: libtpu if it is installed")
    add("--network", action="store_true", help="let a dry plan's script use the network freely")
    add("--unguarded", action="store_true", help="allow --dry on a kernel with no Landlock")
    add("--json", type=_output, metavar="FILE", help="write the plan as JSON")
    add("--html", type=_output, metavar="FILE", help="write the plan as a page, with plots")
    add("script", nargs=argparse.REMAINDER, help="the script, and then its own arguments")
    add = parser.add_argument_group("a server, in place of a script").add_argument
    add("--serve", metavar="MODEL", help="a model's name on the Hub, or its folder")
    add("--prompt-tokens", type=_positive, default=1024, metavar="N", help="default: 1024")
    add("--answer-tokens", type=_positive, default=256, metavar="N", help="default: 256")
    add("--max-num-seqs", type=_positive, default=256, metavar="N", help="default: 256")
    add("--quantization", type=_keyword, choices=["int8"])
    add("--kv-cache-dtype", type=_keyword, choices=["auto", "fp8"])


def _await(child: subprocess.Popen[bytes]) -> None:
    """Ctrl-C reaches the script by itself, and the plan so far is still wanted after it."""
    earlier = {
        signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: child.terminate()),
    }
    child.wait()
    for number, handler in earlier.items():
        signal.signal(number, handler)


@contextlib.contextmanager
def _start_dry(
    command: list[str], scratch: Path, options: argparse.Namespace
) -> Iterator[subprocess.Popen[bytes]]:
    """Start the script behind the guards that must be outside its process."""
    with contextlib.ExitStack() as stack:
        relay = None if options.network else stack.enter_context(hub_relay.running())
        downloads = stack.enter_context(hub_cache.lent(relay.digests if relay else set()))
        variables = {**os.environ, "HF_HUB_CACHE": str(downloads)}
        if options.network and options.unguarded:
            yield subprocess.Popen(command, env=variables)
            return
        folders = staging.writable_folders(scratch, downloads)
        supervisor = seccomp.Supervisor(folders, [relay.socket] if relay else None)
        yield supervisor.start(command, variables | (relay.variables() if relay else {}))
    if places := [f"{host} port {port}" for port, host in supervisor.refused.copy().items()]:
        print(f"torchtpu: {', '.join(places)} refused: {hub_relay.REFUSAL}", file=sys.stderr)


def _rehearse(task: rehearsal.Task, options: argparse.Namespace) -> list[dict[str, Any]] | None:
    """Run the script in a process of its own. Return its reports, unless that process died."""
    with tempfile.TemporaryDirectory(prefix="torchtpu-plan-") as scratch:
        Path(scratch, rehearsal.TASK).write_text(json.dumps(task))
        command = [sys.executable, "-P", "-m", rehearsal.__name__, scratch]
        if options.dry:
            with _start_dry(command, Path(scratch), options) as child:
                _await(child)
        else:
            _await(child := subprocess.Popen(command))
        if (reports := Path(scratch, rehearsal.REPORTS)).exists():
            return list(json.loads(reports.read_text()))
    status = child.returncode
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    print(f"torchtpu: the script's process ended with no plan ({cause})", file=sys.stderr)
    return None


def run(options: argparse.Namespace) -> int:
    arguments = options.script[options.script[:1] == ["--"] :]
    if bool(arguments) == bool(options.serve):
        raise RuntimeError("name either a script, or a model with --serve")
    if arguments and not Path(arguments[0]).is_file():
        raise RuntimeError(f"there is no script {arguments[0]!r}")
    request: PlanRequest = ask(
        "prepare_plan", tpus=options.tpu, prices=options.price, estimator=options.estimator
    )
    if options.serve:
        if options.html:
            raise RuntimeError("the plan of a server has no page: use --json")
        return _present(
            ask("plan_server", request=request, server=served.describe(options)), options
        )
    if options.dry and not options.unguarded and not landlock.version():
        raise RuntimeError(
            "this kernel has no Landlock, so a dry plan cannot keep the programs and native "
            "libraries that the script uses from saving zeros over your files. If the script "
            "writes only through Python, or you run it on a copy, add --unguarded."
        )
    reports: list[dict[str, Any]] = []
    for candidate in request["candidates"]:
        if all(report["topology"] != candidate["topology"] for report in reports):
            more = _rehearse(
                {
                    "request": request,
                    "ranks": candidate["ranks"],
                    "arguments": arguments,
                    "dry": options.dry,
                    "steps": options.steps,
                },
                options,
            )
            if more is None:
                return 1
            known = {report["topology"] for report in reports}
            reports += [report for report in more if report["topology"] not in known]
    return _present(ask("present_plans", request=request, reports=reports), options)


def _present(plans: Presentation, options: argparse.Namespace) -> int:
    print(plans["text"])
    if options.json:
        options.json.write_text(plans["json"], encoding="utf-8")
    if options.html:
        options.html.write_text(plans["html"], encoding="utf-8")
    return int(not plans["passes"])
