"""Measures `tpu` against `cpu` and against hand-written JAX."""
