"""Serves on `tpu` whatever a script or its libraries ask of CUDA.

The shim renames the device in each op that is given one, which holds for every thread and costs the
other ops nothing. The modules here cover what never reaches an op. A tensor still says that it is
on `tpu`, so `device_tests` reports the lines that ask it.
"""

import os
import sys

from torchtpu import _aliases, _sites
from torchtpu._as_cuda import arguments, device_tests, kernels, namespace, process_groups

# Once this is set, the ranks may import PyTorch/XLA's stand-in while they unpickle a function.
_SERVES_XLA = "_TORCH_TPU_SERVES_XLA"


def as_cuda() -> None:
    """Run what is written for CUDA on `tpu` from now on, here and in the processes started here."""
    if _aliases.device_types:
        return
    _aliases.add("cuda")
    _aliases.pass_on()
    if _aliases.STAND_INS not in sys.path:
        # The script's own folder stays first.
        sys.path.insert(1, _aliases.STAND_INS)
    namespace.apply()
    arguments.apply()
    process_groups.apply()
    kernels.apply()
    device_tests.apply()


def serve_xla() -> None:
    """Let the stand-in for PyTorch/XLA be imported, unless a library is only probing for it."""
    # The caller is the stand-in, and above that lie the frames of the import machinery.
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("importlib"):
        frame = frame.f_back
    main = getattr(sys.modules["__main__"], "__package__", None) or "__main__"
    is_scripts = frame.f_globals.get("__name__", "").partition(".")[0] == main.partition(".")[0]
    if not (is_scripts or _sites.is_users(frame.f_code.co_filename) or _SERVES_XLA in os.environ):
        raise ModuleNotFoundError("No module named 'torch_xla'", name="torch_xla")
    os.environ[_SERVES_XLA] = "1"
    as_cuda()
    _aliases.add("xla")
