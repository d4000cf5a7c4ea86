"""One process that shards its tensors over all chips, which `tpu` does not offer."""

from dataclasses import dataclass
from typing import Any, NoReturn


@dataclass
class Mesh:
    device_ids: Any
    mesh_shape: tuple[int, ...]
    axis_names: tuple[str, ...] | None = None


def refuse(name: str) -> NoReturn:
    raise NotImplementedError(
        f"{name} needs one process for all chips, and tpu has a process for each. Start them with "
        "`torchtpu run --nproc all`, and shard with DTensor: torch.distributed.tensor."
        "distribute_tensor, fully_shard or parallelize_module."
    )


def mark_sharding(*_: object, **__: object) -> NoReturn:
    refuse("mark_sharding")


def ShardingSpec(*_: object, **__: object) -> NoReturn:
    refuse("ShardingSpec")
