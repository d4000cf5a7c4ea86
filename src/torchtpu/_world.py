"""This process's place in a job that has one process for each chip."""

import os
import sys
from dataclasses import dataclass

import torch
import torch.distributed as dist

from torchtpu import _messages


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    store: "dist.Store | None" = None
    """None stands for the launcher's."""

    def place(self) -> _messages.World:
        """Without a launcher's word, all ranks are taken to be on this host."""
        return {
            "rank": self.rank,
            "size": self.size,
            "local_rank": int(os.environ.get("LOCAL_RANK", self.rank)),
            "local_size": int(os.environ.get("LOCAL_WORLD_SIZE", self.size)),
        }

    def share_store(self) -> bool:
        """Give the shim the store on which the plugins meet, if there are others to meet."""
        if self.size < 2:
            return False
        store = self.store or next(dist.rendezvous("env://"))[0]
        # The launcher's store outlives the ranks that it restarts.
        prefix = f"torchtpu/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        carrier = dist.ProcessGroup(dist.PrefixStore(prefix, store), self.rank, self.size)
        torch.ops.torchtpu.keep_store(carrier.boxed())
        return True


def from_environment() -> World | None:
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return World(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return None


def refuse_training_apart() -> None:
    """Call after a step with no collective. Accelerate takes each `tpu` rank for the only one."""
    accelerate = sys.modules.get("accelerate.state")
    state = accelerate.PartialState._shared_state if accelerate else {}
    is_misled = state.get("num_processes") == 1 and str(state.get("device")).startswith("tpu")
    if is_misled and (world := from_environment()) and world.size > 1:
        raise RuntimeError(
            f"This job has {world.size} ranks, but Accelerate and Trainer run as one process on "
            "tpu, so each rank would train a model of its own. Start one process, or synchronise "
            "the gradients yourself: wrap the model in DistributedDataParallel or fully_shard, "
            "and give each rank its share of the data."
        )
