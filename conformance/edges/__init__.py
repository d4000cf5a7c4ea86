"""Checks ops where OpInfo's small samples never go: at extreme values, and at great lengths."""
