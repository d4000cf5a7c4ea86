"""PyTorch's test databases, run on `tpu` against `cpu`."""
