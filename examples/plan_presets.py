"""Print the table of docs/examples.md: what a step of each full-size preset needs on a TPU."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

PLANS = [
    ("llama", "llama3-8b", "v6e-32"),
    ("qwen", "qwen3-4b", "v6e-8"),
    ("resnet", "resnet50", "v6e-1"),
    ("dlrm", "criteo", "v6e-1"),
    ("mingpt", "gpt2", "v6e-1"),
    ("unet", "unet", "v6e-1"),
]


def row(example: str, preset: str, tpu: str, folder: Path) -> str:
    script, saved = Path(__file__).with_name(f"{example}.py"), folder / f"{example}.json"
    planner = [
        sys.executable,
        "-m",
        "torchtpu",
        "plan",
        "--tpu",
        tpu,
        "--dry",
        "--steps=5",
        f"--json={saved}",
    ]
    # With a worker, loading the data is no part of the host's time.
    arguments = [str(script), f"--preset={preset}", "--dtype=bfloat16", "--workers=1"]
    result = subprocess.run([*planner, *arguments], capture_output=True, text=True)
    if not saved.exists() or (plan := json.loads(saved.read_text()))["raised"]:
        sys.exit(result.stderr)
    verdict = "yes" if plan["fits"] and plan["compiles"] else "no"
    peak = " to ".join(f"{size / 2**30:.1f}" for size in plan["peak_hbm_range"])
    step = " to ".join(f"{seconds * 1e3:,.0f}" for seconds in plan["seconds_per_step_range"])
    share = f"{plan['share_of_peak_flops']:.0%}"
    cells = [f"`{example}.py`", f"`{preset}`", tpu, verdict, peak, step, plan["bound_by"], share]
    return "| " + " | ".join(cells) + " |"


def main() -> None:
    print(
        "| Example | Preset | TPU | Fits | Peak HBM, GiB | Step, ms | Bound by | Of peak FLOP/s |"
    )
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for example, preset, tpu in PLANS:
            print(row(example, preset, tpu, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
