"""The calls on a device."""
