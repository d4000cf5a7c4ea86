"""PyTorch's OpInfo database, run on `tpu` against `cpu`."""
