"""Compiles a program of every Go rule with libtpu, in each dtype that the rule was run in."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import torch

from conformance.results import PADDED
from conformance.workers import run_all
from torchtpu._runtime import command

PROGRAMS = Path("build/programs")
TOPOLOGIES = ["v5e:1x1", "v5p:1x1x1", "v6e:1x1", "tpu7x:1x1x1"]
# The tests' programs stand in only for rules that no OpInfo entry reaches.
TESTS = "tests"

_smallest = {}


@dataclass
class Compiled:
    rules: int
    programs: int
    missed: list[str]
    failures: list[str]


def save_programs(programs, folder, origin):
    """Keep each program that is the smallest so far to hold one of its rules."""
    folder.mkdir(parents=True, exist_ok=True)
    for program in programs:
        size = len(program.stablehlo)
        rules = program.padded_rules if folder.name.endswith(PADDED) else program.rules
        better = [rule for rule in rules if size < _smallest.get((folder, rule), size + 1)]
        _smallest.update({(folder, rule): size for rule in better})
        if better:
            name = hashlib.sha256(program.stablehlo.encode()).hexdigest()[:16]
            saved = {"origin": origin, "stablehlo": program.stablehlo, "rules": rules}
            (folder / f"{name}.json").write_text(json.dumps(saved))


def covering_programs():
    """Pick few programs that hold every rule of each folder between them."""
    chosen, reached = [], set()
    for folder in sorted(PROGRAMS.iterdir(), key=lambda folder: folder.name == TESTS):
        saved = [json.loads(path.read_text()) for path in sorted(folder.iterdir())]
        wanted = {rule for program in saved for rule in program["rules"]}
        wanted -= reached if folder.name == TESTS else set()
        reached |= wanted
        while wanted:
            best = max(
                saved, key=lambda p: len(wanted & set(p["rules"])) / (5e3 + len(p["stablehlo"]))
            )
            wanted -= set(best["rules"])
            chosen.append({**best, "origin": f"{best['origin']} ({folder.name})"})
    return chosen, reached


def failures_of(saved):
    program, failures = torch.tpu.Program(saved["stablehlo"], saved["rules"]), []
    for topology in TOPOLOGIES:
        try:
            program.compile_for(topology)
        except RuntimeError as error:
            failures.append(" ".join(str(error).split())[:300])
    return failures


def compile_saved_programs(workers, timeout):
    programs, reached = covering_programs()
    failures = []
    for saved, _, outcome in run_all(failures_of, programs, workers, timeout):
        for failure in [outcome] if isinstance(outcome, str) else outcome:
            failures.append(f"{saved['origin']}: {failure}")
            print(failures[-1], flush=True)
    # Asking starts the runtime, so it must wait until no more workers are forked.
    rules = command("rules")
    missed = sorted(set(rules) - reached)
    print(f"libtpu: {len(programs)} programs, {len(failures)} failures; rules not run: {missed}")
    return Compiled(len(rules), len(programs), missed, failures)
