"""Reads from a model's configuration what the plan of a server needs. It loads no weights."""

import argparse

import torch

from torchtpu._messages import Server


def describe(options: argparse.Namespace) -> Server:
    try:
        import transformers as hf
    except ImportError:
        raise RuntimeError("--serve needs Transformers: run `pip install transformers`") from None
    try:
        config = hf.AutoConfig.from_pretrained(options.serve).get_text_config()
        with torch.device("meta"):
            model = hf.AutoModelForCausalLM.from_config(config)
        heads, width = config.num_attention_heads, config.hidden_size
    except (AttributeError, ValueError) as error:
        raise RuntimeError(
            f"{options.serve} is no language model with attention: {error}"
        ) from None
    head = model.get_output_embeddings().weight
    tables = {id(each.weight) for each in model.modules() if isinstance(each, torch.nn.Embedding)}
    others = [weight for weight in model.parameters() if weight is not head]
    experts = [weight for weight in others if weight.dim() == 3]
    linear = sum(w.numel() for w in others if w.dim() == 2 and id(w) not in tables)
    in_experts = sum(weight.numel() for weight in experts)
    return {
        "model": options.serve,
        "weights": linear,
        "expert_weights": in_experts,
        "active_experts": getattr(config, "num_experts_per_tok", 1) / len(experts[0])
        if experts
        else 0,
        "head_weights": head.numel(),
        "other_weights": sum(weight.numel() for weight in others) - linear - in_experts,
        "layers": config.num_hidden_layers,
        "width": width,
        "heads": heads,
        "key_heads": getattr(config, "num_key_value_heads", None) or heads,
        "head_width": getattr(config, "head_dim", None) or width // heads,
        "weight_size": 1 if options.quantization else 2,
        "cache_size": 1 if options.kv_cache_dtype == "fp8" else 2,
        "prompt_tokens": options.prompt_tokens,
        "answer_tokens": options.answer_tokens,
        "most_requests": options.max_num_seqs,
    }
