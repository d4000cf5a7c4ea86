"""A native PyTorch backend for Google's TPUs. Importing it registers the device `tpu`."""

from torchtpu._registration import register

register()
