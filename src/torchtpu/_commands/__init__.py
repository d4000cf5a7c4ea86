"""The parts of the `torchtpu` command. Each module has `add_arguments` and `run`."""
