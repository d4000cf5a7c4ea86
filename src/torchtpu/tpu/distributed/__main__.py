"""Print the variables that every rank of a job needs, as commands for a shell."""

import argparse
import os
import shlex

from torchtpu._runtime import ask

parser = argparse.ArgumentParser(prog="python -m torch.tpu.distributed", description=__doc__)
parser.add_argument("--nnodes", type=int, default=0, help="default: all in TPU_WORKER_HOSTNAMES")
parser.add_argument(
    "--nproc-per-node", "--nproc_per_node", type=int, default=0, help="default: one for each device"
)
options = parser.parse_args()
try:
    variables = ask("job_environment", nodes=options.nnodes, per_node=options.nproc_per_node)
except RuntimeError as error:
    parser.exit(2, f"{error}\n")
for name, value in variables.items():
    print(f"export {name}={shlex.quote(os.environ.get(name, value))}")
