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
        "--steps=3",
        f"--json={saved}",
    ]
    arguments = [str(script), f"--preset={preset}", "--dtype=bfloat16", f"--output={folder}"]
    result = subprocess.run([*planner, *arguments], capture_output=True, text=True)
    if not saved.exists() or (plan := json.loads(saved.read_text()))["raised"]:
        sys.exit(result.stderr)
    verdict = "yes" if plan["fits"] and plan["compiles"] else "no"
    peak, step = plan["peak_hbm_bytes"] / 2**30, plan["estimated_seconds_per_step"] * 1e3
    cells = [example, f"`{preset}`", tpu, plan["programs"], f"{peak:.1f} GiB", f"{step:.0f} ms"]
    return "| " + " | ".join(map(str, [*cells, verdict])) + " |"


def main() -> None:
    print("| Example | Preset | TPU | Programs | Peak HBM | Estimated step | Compiles and fits |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for example, preset, tpu in PLANS:
            print(row(example, preset, tpu, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
