"""What vLLM asks of a platform before it starts a worker. None of it may start the runtime."""

import importlib.metadata
import os
from typing import Any, ClassVar

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from torchtpu import _groups, _host, _runtime

RELEASE = "0.36"
# A TPU's kernel holds all tables of pages in a memory of 1 MiB, and this is half of that.
_MOST_TABLE_ENTRIES = 1 << 17


class TPUPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "tpu"
    dispatch_key = "PrivateUse1"
    dist_backend = _groups.NAME
    # A step is captured whole, so nothing within it needs a compiler of its own.
    simple_compile_backend = "eager"
    supported_quantization: ClassVar[list[str]] = ["int8"]

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's own are for other devices."""

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        if not (found := importlib.metadata.version("vllm")).startswith(f"{RELEASE}."):
            raise RuntimeError(
                f"torchtpu-go fits vLLM {RELEASE}, and this is {found}: install the extra [vllm], "
                "or set VLLM_PLUGINS= to run vLLM on another device."
            )
        importlib.import_module("torchtpu._vllm.quantisation")

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.model_config is not None:
            _refuse_what_is_not_served(vllm_config)
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "torchtpu._vllm.worker.Worker"
        # The device does not work in a fork of a process that has used it.
        if _runtime.is_started():
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        cache, scheduler = vllm_config.cache_config, vllm_config.scheduler_config
        if not cache.user_specified_block_size and _host.foresee_backend()[0] == "tpu":
            slots = scheduler.max_num_seqs * vllm_config.model_config.max_model_len
            while slots > _MOST_TABLE_ENTRIES * cache.block_size:
                cache.block_size *= 2

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from vllm.exceptions import VLLMValidationError

        unserved = ("prompt_logprob_token_ids", "thinking_token_budget", "trace_decode_token_ids")
        for name in unserved:
            if getattr(params, name, None) is not None:
                raise VLLMValidationError(f"{name} is not served on tpu", parameter=name)

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, **_: Any
    ) -> str:
        return "torchtpu._vllm.attention.Backend"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "tpu"

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        torch.get_device_module("tpu").set_device(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch.get_device_module("tpu").manual_seed_all(seed)

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False


def _refuse_what_is_not_served(config: Any) -> None:
    model, parallel = config.model_config, config.parallel_config
    features = {
        "a model that does not generate text": model.runner_type != "generate",
        "images, audio or video (pass --language-model-only)": model.is_multimodal_model
        and not model.multimodal_config.language_model_only,
        "a model with an encoder": model.is_encoder_decoder,
        "a model with recurrent state": model.is_hybrid or model.is_attention_free,
        "latent attention (set VLLM_MLA_DISABLE=1)": model.use_mla,
        "logits processors of your own": model.logits_processors,
        "embeddings as a prompt": model.enable_prompt_embeds,
        "returning the sampling mask": getattr(model, "return_sampling_mask", False),
        "LoRA": config.lora_config,
        "speculative decoding": config.speculative_config,
        "watermarking": config.watermark_config,
        "a connector for the cache": config.kv_transfer_config,
        "pipeline, context or expert parallelism": parallel.enable_expert_parallel
        or parallel.world_size != parallel.tensor_parallel_size
        or parallel.decode_context_parallel_size > 1,
        "data parallelism with experts or with tensor parallelism": parallel.data_parallel_size > 1
        and (model.is_moe or parallel.world_size > 1),
        f"a cache in {config.cache_config.cache_dtype}": config.cache_config.cache_dtype
        not in ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2"),
    }
    if asked := [name for name, is_asked in features.items() if is_asked]:
        raise ValueError(f"vLLM on tpu does not serve {' or '.join(asked)}")
