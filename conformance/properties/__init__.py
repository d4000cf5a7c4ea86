"""How entries with no single right answer are compared.

A property maps a sample and the op's result to what must be equal on both devices: the product of
a factorisation, say, or whether draws lie in their support. It runs on the result's own device, and
gradients are taken through it. Dtypes, sizes and strides are still compared on the result itself.
"""

import importlib
import pkgutil

PROPERTIES = {}


def defines(*entries):
    """Register a property for the entries with these full names."""

    def register(function):
        PROPERTIES.update(dict.fromkeys(entries, function))
        return function

    return register


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
