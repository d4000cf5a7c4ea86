"""FlashAttention's layers that hold no attention."""
