"""Makes the libraries in which Python registers ops and kernels."""

import weakref

import torch

# A library's registrations last only as long as it does.
_libraries: list[torch.library.Library] = []


def lasting_library(namespace: str, kind: str) -> torch.library.Library:
    """Return one that still serves the script's exit handlers, whenever those were registered."""
    _libraries.append(library := torch.library.Library(namespace, kind))
    for reference in weakref.getweakrefs(library):
        if isinstance(finalizer := reference.__callback__, weakref.finalize):
            finalizer.atexit = False
    return library
