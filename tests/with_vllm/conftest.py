"""These tests need vLLM's own environment, in which `make test-slow` runs them."""

import os

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.update(TORCH_TPU_FALLBACK="error", TORCH_TPU_CACHE_DIR="off")
