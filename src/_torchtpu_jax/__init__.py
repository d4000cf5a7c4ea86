"""All that needs JAX and not PyTorch. It lies outside `torchtpu`, which would import both."""
