"""The platform plugin for vLLM, which keeps its own scheduler and server."""
