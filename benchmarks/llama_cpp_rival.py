"""Greedy decoding with llama.cpp, of a Llama whose matrices are all Q8_0."""

import itertools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
from transformers import PreTrainedModel

from benchmarks.workloads import Decoding


def write(model: PreTrainedModel, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    eight_bits = gguf.GGMLQuantizationType.Q8_0
    for name, parameter in model.named_parameters():
        weight, theirs = parameter.detach(), names.get_name(name, [".weight"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Transformers rotates the two halves of a head, and llama.cpp rotates neighbours.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        if weight.ndim == 1:
            writer.add_tensor(theirs, weight.numpy())
        else:
            writer.add_tensor(theirs, gguf.quantize(weight.numpy(), eight_bits), None, eight_bits)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@llama_cpp.llama_log_callback
def silence(*_: object) -> None:
    pass


def start(workload: Decoding) -> Callable[[], list[int]]:
    model, rounds = workload.model(), itertools.count()
    llama_cpp.llama_log_set(silence, None)
    llama_cpp.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        write(model, path := Path(folder, "model.gguf"))
        defaults = llama_cpp.llama_model_default_params()
        loaded = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
    settings, vocabulary = llama_cpp.llama_context_default_params(), model.config.vocab_size
    settings.n_ctx = workload.slots
    settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
    # That makes a token a seventh faster.
    settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
    context = llama_cpp.llama_init_from_model(loaded, settings)

    def logits_after(tokens: list[int]) -> np.ndarray:
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        if status := llama_cpp.llama_decode(
            context, llama_cpp.llama_batch_get_one(array, len(tokens))
        ):
            raise RuntimeError(f"llama_decode failed with status {status}")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), [vocabulary])

    # Its rounding is not torchao's, so its tokens may differ. Its logits must follow the model's.
    with torch.no_grad():
        expected = model(workload.prompt(0)).logits[0, -1].numpy()
    if np.corrcoef(logits_after(workload.prompt(0)[0].tolist()), expected)[0, 1] < 0.99:
        raise RuntimeError("llama.cpp does not compute the model that it was given")

    def generate() -> list[int]:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        tokens = [int(logits_after(workload.prompt(next(rounds))[0].tolist()).argmax())]
        while len(tokens) < workload.units:
            tokens.append(int(logits_after(tokens[-1:]).argmax()))
        return tokens

    return generate
