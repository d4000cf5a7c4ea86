"""Fine-tune a Llama on a text or JSONL file, or chat with one."""

import chat_model
import training

TINY = {
    "model_type": "llama",
    "vocab_size": 257,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRESETS = {
    "smollm2": {"model": SMOL, "length": 56, "steps": 12, "batch": 2, "rate": 2e-4},
    "tiny": {"config": TINY, "length": 96, "steps": 150, "batch": 4, "rate": 3e-3},
    "llama3-8b": {
        "config": LLAMA_3_8B,
        "length": 2048,
        "steps": 1000,
        "batch": 1,
        "rate": 2e-5,
        "dtype": "bfloat16",
        "recomputes": True,
    },
}
prepare = chat_model.prepare


def parse(arguments: list[str] | None = None) -> training.Options:
    return chat_model.parse("llama", __doc__, PRESETS, arguments)


if __name__ == "__main__":
    training.run_main(lambda: chat_model.main(parse()))
