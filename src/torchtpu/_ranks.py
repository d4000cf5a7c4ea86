"""Runs a function on several ranks, each in a new process.

A fork would not do, since the device does not work in the child of a process that has used it. Nor
would multiprocessing's spawn, which finds a function by its name, and a notebook's have no file.
"""

import codecs
import contextlib
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
import types
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import cloudpickle
import torch
import torch.distributed as dist

from torchtpu import _host, _runtime, _sites

# The classes and functions that have been sent by value, by their ids in the launching process.
_sent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_RANK_SCRIPT = "import sys; sys.path[:] = sys.argv[2:]; import torchtpu._ranks as r; r.serve()"
_POLL_SECONDS = 0.1


def launch(
    function: Callable[..., Any], args: Sequence[Any] = (), nprocs: int | None = None
) -> list[Any]:
    """Run `function(rank, *args)` on `nprocs` ranks, and return their results in order.

    By default there is a rank for each chip. Each has torchrun's variables, and its output is shown
    here. Tensors in the results are on the CPU. If a rank fails, the others are stopped.
    """
    count = _host.ranks_for_host() if nprocs is None else nprocs
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"nprocs must be a whole number from 1 up, but is {nprocs!r}")
    with tempfile.TemporaryDirectory(prefix="torchtpu-launch-") as scratch, job(count) as ranks:
        folder = Path(scratch)
        _send(folder / "task", function, args)
        command = [sys.executable, "-u", "-c", _RANK_SCRIPT, scratch, *map(str, sys.path)]
        with contextlib.ExitStack() as stack:
            processes = [stack.enter_context(_started(command, each)) for each in ranks]
            if (failed := _relay_until_done(processes)) is not None:
                raise RuntimeError(_failure(folder, processes, failed))
        return [_result(folder, rank) for rank in range(count)]


@contextlib.contextmanager
def job(count: int) -> Iterator[list[dict[str, str]]]:
    """Give torchrun's variables for each rank, and keep the store at which they meet."""
    if _runtime.is_started() and _runtime.describe()["platform"] != "cpu":
        raise RuntimeError(
            "This process has used tpu, so it holds a chip that the ranks need, and a chip cannot "
            "be given back. Restart the kernel, and run again every cell but those that put a "
            "tensor or a model on the device. Do that only within the function that you launch."
        )
    # The store takes the socket over, so no other process can get its port in between.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    shared = {
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)),
        **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT"), "0"),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS")
        or str(max(1, torch.get_num_threads() // count)),
    }
    yield [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(count)]


def _save(value: object, file: Path, pickler: type) -> None:
    module = types.ModuleType("pickle")
    vars(module)["Pickler"] = pickler
    torch.save(value, file, pickle_module=module, pickle_protocol=cloudpickle.DEFAULT_PROTOCOL)


@contextlib.contextmanager
def _sending_lost_modules() -> Iterator[None]:
    """Pickle by value what is in the user's modules that a new process could not import."""
    registered = cloudpickle.list_registry_pickle_by_value()
    lost = [
        module
        for name, module in list(sys.modules.items())
        if (file := getattr(module, "__dict__", {}).get("__file__"))
        and _sites.is_users(file)
        and name not in registered
        and name == module.__name__
        and not any(finder.find_spec(name.partition(".")[0], None) for finder in sys.meta_path)
    ]
    with contextlib.ExitStack() as stack:
        for module in lost:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _send(file: Path, function: Callable[..., Any], args: Sequence[Any]) -> None:
    by_value: dict[int, Any] = {}

    class Noting(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            reduced = super().reducer_override(value)
            if reduced is not NotImplemented and isinstance(value, type | types.FunctionType):
                by_value[id(value)] = _sent[id(value)] = value
            if value is everything_sent:
                return dict, (list(by_value.items()),)
            return reduced

    # This is pickled last, by when the table is whole.
    everything_sent = types.SimpleNamespace()
    settings = torch.get_default_dtype(), torch.get_rng_state()
    with _sending_lost_modules():
        _save((function, tuple(args), settings, everything_sent), file, Noting)


@contextlib.contextmanager
def _started(command: list[str], variables: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    """A rank has a group of processes to itself, so that its workers are stopped with it."""
    with subprocess.Popen(
        command,
        env={**os.environ, **variables, "PYTHONIOENCODING": "utf-8"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _relay_until_done(processes: list[subprocess.Popen[bytes]]) -> int | None:
    """Return a rank that failed, if any. A notebook shows only what Python's streams are given."""
    with selectors.DefaultSelector() as selector:
        for process in processes:
            pipes: list[Any] = [process.stdout, process.stderr]
            for pipe, stream in zip(pipes, (sys.stdout, sys.stderr), strict=True):
                decoder = codecs.getincrementaldecoder("utf-8")("replace")
                selector.register(pipe, selectors.EVENT_READ, _Relay(stream, decoder))
        while True:
            statuses = [process.poll() for process in processes]
            is_over = any(statuses) or None not in statuses
            for key, _ in selector.select(0 if is_over else _POLL_SECONDS):
                # One read takes all that a pipe can hold.
                if data := os.read(key.fd, 1 << 20):
                    key.data.write(data)
                else:
                    selector.unregister(key.fileobj)
            if is_over:
                return next((rank for rank, status in enumerate(statuses) if status), None)


class _Relay:
    def __init__(self, stream: IO[str], decoder: codecs.IncrementalDecoder) -> None:
        self.stream, self.decoder = stream, decoder

    def write(self, data: bytes) -> None:
        print(self.decoder.decode(data), end="", file=self.stream, flush=True)


def _failure(folder: Path, processes: list[subprocess.Popen[bytes]], failed: int) -> str:
    """One rank's failure makes the others fail, so the earliest is the one to tell of."""
    status = processes[failed].returncode
    errors = sorted(folder.glob("*.error"), key=lambda file: file.stat().st_mtime_ns)
    if status > 0 and errors:
        return f"rank {errors[0].stem} failed:\n\n{errors[0].read_text('utf-8')}"
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"rank {failed} ended before its function returned ({cause})"


def _result(folder: Path, rank: int) -> Any:
    """A rank that called `sys.exit(0)` has none."""
    file = folder / f"{rank}.result"
    return torch.load(file, "cpu", weights_only=False) if file.exists() else None


def _recall(key: int) -> Any:
    return _sent[key]


def _same(value: Any) -> Any:
    return value


def _return(file: Path, result: object, received: dict[int, Any]) -> None:
    keys = {id(value): key for key, value in received.items()}

    class Returning(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            # To send a class back by value would replace the methods of the notebook's own.
            if id(value) in keys:
                return _recall, (keys[id(value)],)
            # This wrapper cannot exist without its process group.
            if isinstance(value, torch.nn.parallel.DistributedDataParallel):
                return _same, (value.module,)
            return super().reducer_override(value)

    _save(result, file, Returning)


def serve() -> None:
    """Be one rank."""
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    del sys.argv[1:]
    # If the launching process is killed, it cannot stop this one.
    torch.multiprocessing._prctl_pr_set_pdeathsig(signal.SIGKILL)  # type: ignore[attr-defined]
    try:
        function, args, (dtype, state), received = torch.load(folder / "task", weights_only=False)
        torch.set_default_dtype(dtype)
        torch.set_rng_state(state)
        _return(folder / f"{rank}.result", function(rank, *args), received)
        torch.accelerator.synchronize()
        if dist.is_initialized():
            dist.destroy_process_group()
    except Exception:
        (folder / f"{rank}.error").write_text(traceback.format_exc(), "utf-8")
        sys.exit(1)
