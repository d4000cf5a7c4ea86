"""The process that holds one rank of the model. vLLM's executor calls these methods by name."""

import contextlib
import importlib
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import get_layers_from_vllm_config, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.layers.attention import attention as layers
from vllm.model_executor.model_loader import get_model
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from torchtpu import _groups, _runtime
from torchtpu._vllm import attention
from torchtpu._vllm.runner import Runner
from torchtpu.tpu import memory, shapes

# On the CPU the device's memory is the host's, which other programs need too.
_MOST_CACHE_ON_HOST = 4 << 30


class Worker(WorkerBase):
    def init_device(self) -> None:
        for module in ("experts", "quantisation"):
            importlib.import_module(f"{__package__}.{module}")
        ranks = self.parallel_config
        # The runtime finds its chip by these. Each replica of a model is a job of its own.
        os.environ["LOCAL_RANK"] = str(ranks.data_parallel_rank_local or self.local_rank)
        os.environ["LOCAL_WORLD_SIZE"] = str(ranks.local_world_size)
        self.device = torch.device("tpu", 0)
        init_distributed_environment(
            ranks.world_size, self.rank, self.distributed_init_method, self.local_rank, _groups.NAME
        )
        ensure_model_parallel_initialized(ranks.tensor_parallel_size, 1)
        set_random_seed(self.model_config.seed)

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        """The runner's sizes are buckets already."""
        with (
            set_current_vllm_config(self.vllm_config),
            torch.inference_mode(),
            shapes.padding(shapes.Padding.OFF),
        ):
            yield

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with set_current_vllm_config(self.vllm_config), shapes.padding(shapes.Padding.OFF):
            self._model = get_model(vllm_config=self.vllm_config)

    def get_model(self) -> Any:
        return self._model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def _layers(self) -> dict[str, Any]:
        return dict(get_layers_from_vllm_config(self.vllm_config, layers.Attention))

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        """A layer with a window keeps all its pages too, so one table serves every layer."""
        configs = {}
        for name, layer in self._layers().items():
            if type(layer).get_kv_cache_config is not layers.Attention.get_kv_cache_config:
                raise ValueError(f"vLLM on tpu does not serve {type(layer).__name__}")
            pages = attention.empty_pages(layer, 0, self.cache_config.block_size)
            _, slots, heads, width = pages.shape
            spec = layers.AttentionSpec(
                block_size=slots, num_kv_heads=heads // 2, head_size=width, dtype=pages.dtype
            )
            configs[name] = layers.FullAttentionManager.layer_config(spec)
        return configs

    def determine_available_memory(self) -> int:
        """What `gpu_memory_utilization` leaves over is for the temporaries of a step."""
        if asked := self.cache_config.kv_cache_memory_bytes:
            return int(asked)
        free, total = memory.mem_get_info()
        room = int(free - (1 - self.cache_config.resolved_gpu_memory_utilization) * total)
        if _runtime.describe()["platform"] != "cpu":
            return room
        return min(room // 2, _MOST_CACHE_ON_HOST) // int(self.parallel_config.world_size)

    def update_max_model_len(self, length: int) -> None:
        self.model_config.max_model_len = length

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self.cache_config.num_gpu_blocks = count = kv_cache_config.num_blocks
        with self._serving():
            for layer in self._layers().values():
                layer.kv_cache = attention.empty_pages(layer, count, self.cache_config.block_size)
            self._runner = Runner(self.vllm_config, self._model)

    def compile_or_warm_up_model(self) -> Any:
        start = time.perf_counter()
        with self._serving():
            self._runner.warm_up()
        return CompilationTimes(time.perf_counter() - start, 0)

    def execute_model(self, scheduler_output: Any) -> Any:
        """The work waits for `sample_tokens`, which vLLM calls if this returns nothing."""
        self._runner.update(scheduler_output)
        with torch.inference_mode():
            for copy in scheduler_output.kv_cache_block_copies or ():
                for layer in self._layers().values():
                    layer.kv_cache[copy.dst_block_id] = layer.kv_cache[copy.src_block_id].clone()
        self._counts = scheduler_output.num_scheduled_tokens
        return None if self._counts else ModelRunnerOutput([])

    def sample_tokens(self, grammar_output: Any) -> Any:
        grammars = {}
        if grammar_output is not None:
            names = grammar_output.structured_output_request_ids
            grammars = dict(zip(names, grammar_output.grammar_bitmask, strict=True))
        with self._serving():
            return self._runner.run(self._counts, grammars)

    def reset_encoder_cache(self) -> None:
        """No model with an encoder is served."""
