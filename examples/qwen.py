"""Fine-tune a Qwen on a text or JSONL file, or chat with one, such as --model Qwen/Qwen3-0.6B."""

import chat_model
import training

TINY = {
    "model_type": "qwen3",
    "vocab_size": 257,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
EXPERTS = TINY | {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}
QWEN3_4B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "rope_theta": 1000000.0,
}
PRESETS = {
    "tiny": {"config": TINY, "length": 96, "steps": 150, "batch": 4, "rate": 3e-3},
    "experts": {"config": EXPERTS, "length": 96, "steps": 150, "batch": 4, "rate": 3e-3},
    "qwen3-4b": {
        "config": QWEN3_4B,
        "length": 2048,
        "steps": 1000,
        "batch": 1,
        "rate": 2e-5,
        "dtype": "bfloat16",
    },
}
prepare = chat_model.prepare


def parse(arguments: list[str] | None = None) -> training.Options:
    return chat_model.parse("qwen", __doc__, PRESETS, arguments)


if __name__ == "__main__":
    training.run_main(lambda: chat_model.main(parse()))
