"""Has the kernel ask us before a script connects anywhere, or changes the attributes of a file.

Landlock knows neither addresses nor attributes, and containers seldom let a user make a network
namespace. So a seccomp filter hands those system calls to a thread of this process. It guards
against a script's habits, and is no sandbox for a hostile one.
"""

import contextlib
import ctypes
import errno
import fcntl
import ipaddress
import os
import platform
import select
import socket
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The numbers of system calls on x86-64 and on AArch64, which lacks some.
_MACHINES = ("x86_64", "aarch64")
_SECCOMP, _IO_URING_SETUP = (317, 277), (425, 425)
_SOCKET, _CONNECT, _LISTEN = (41, 198), (42, 203), (50, 201)
# The forms of chmod, chown, utime, setxattr and removexattr, by how they name their file.
_BY_PATH = (90, 92, 94, 132, 235, 188, 189, 197, 198), (5, 6, 14, 15)
_BY_DESCRIPTOR = (91, 93, 190, 199), (7, 16, 52, 55)
_BY_BOTH = (260, 261, 268, 280, 452), (53, 54, 88, 452)

_SET_NO_NEW_PRIVS, _SET_FILTER, _NEW_LISTENER = 38, 1, 8
_LOAD, _JUMP_IF_EQUAL, _RETURN, _ALLOW, _ASK = 0x20, 0x15, 0x06, 0x7FFF0000, 0x7FC00000
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_QUESTION, _ANSWER = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")
_AT_CWD, _PATH_MAX = -100, 4096

_libc = ctypes.CDLL(None, use_errno=True)


def _ask_about(calls: list[int], seccomp: int) -> int:
    """Bind the calling thread and all that it starts. Return where the questions arrive."""
    steps = [(_LOAD, 0, 0, 0)]
    steps += [(_JUMP_IF_EQUAL, len(calls) - i, 0, call) for i, call in enumerate(calls)]
    steps += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _ASK)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    _libc.prctl(_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if (questions := int(_libc.syscall(seccomp, _SET_FILTER, _NEW_LISTENER, program))) < 0:
        raise RuntimeError(
            f"this kernel refuses a seccomp filter ({os.strerror(ctypes.get_errno())}), so a dry "
            "plan cannot keep the script from uploading zeros. If it sends nothing and changes no "
            "file's permissions, add --network --unguarded."
        )
    return questions


def _read(process: int, address: int, size: int) -> bytes:
    with Path(f"/proc/{process}/mem").open("rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _listeners() -> set[tuple[int | str, str]]:
    """Return the port or the path of each of this machine's listening sockets, with its inode."""
    found: set[tuple[int | str, str]] = set()
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        rows = (line.split() for line in table.read_text().splitlines()[1:])
        found |= {(int(row[1][-4:], 16), row[9]) for row in rows if row[3] == "0A"}
    lines = os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()[1:]
    return found | {(r[7], r[6]) for r in (line.split(None, 7) for line in lines) if len(r) == 8}


def _is_this_machine(host: str, family: int) -> bool:
    """Only a machine's own addresses can be bound."""
    with socket.socket(family) as probe, contextlib.suppress(OSError):
        probe.bind((host, 0))
        return True
    return False


class Supervisor:
    """Starts a process that can change attributes only within some folders.

    Given `services`, that process and its descendants can connect only to those and to each other.
    """

    def __init__(self, folders: list[Path], services: list[socket.socket] | None) -> None:
        if platform.machine() not in _MACHINES:
            raise RuntimeError(f"a dry plan on {platform.machine()} needs --network --unguarded")
        self.machine = _MACHINES.index(platform.machine())
        self.folders = [folder.resolve() for folder in folders]
        self.guards_network = services is not None
        # These are the inodes of the sockets that may be reached.
        self.reachable = {str(os.fstat(each.fileno()).st_ino) for each in services or []}
        # A rank may try before its peer listens, so a port leaves this once it has been reached.
        self.refused: dict[int, str] = {}

    def start(self, command: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
        calls = [n for kind in (_BY_PATH, _BY_DESCRIPTOR, _BY_BOTH) for n in kind[self.machine]]
        if self.guards_network:
            calls += [call[self.machine] for call in (_SOCKET, _CONNECT, _LISTEN, _IO_URING_SETUP)]
        # A filter lasts for good, so it goes on a thread that does nothing else.
        with ThreadPoolExecutor(1) as bound:
            questions = bound.submit(_ask_about, calls, _SECCOMP[self.machine]).result()
            threading.Thread(target=self._answer, args=(questions,), daemon=True).start()
            return bound.submit(subprocess.Popen, command, env=variables).result()

    def _answer(self, questions: int) -> None:
        waiting = select.poll()
        waiting.register(questions, select.POLLIN)
        # The kernel hangs up once all the bound processes have ended.
        while waiting.poll()[0][1] & select.POLLIN:
            # A signal may take the caller out of its call at any time.
            with contextlib.suppress(FileNotFoundError):
                fcntl.ioctl(questions, _RECEIVE, question := bytearray(_QUESTION.size))
                serial, process, _, call, _, _, *arguments = _QUESTION.unpack(question)
                try:
                    error = self._refusal(process, call, arguments)
                except (OSError, ValueError, OverflowError, struct.error):
                    error = errno.EPERM
                answer = _ANSWER.pack(serial, 0, -error, 0 if error else _CONTINUE)
                fcntl.ioctl(questions, _SEND, answer)
        os.close(questions)

    def _refusal(self, process: int, call: int, arguments: list[int]) -> int:
        """Return the error for a call, or zero to let it go on."""
        first = ctypes.c_int(arguments[0]).value
        if call == _SOCKET[self.machine]:
            # Datagrams need no connection. Netlink is how a process learns its own addresses.
            is_connected = arguments[1] & 0xF in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET)
            return 0 if is_connected or first == socket.AF_NETLINK else errno.EACCES
        if call == _LISTEN[self.machine]:
            self.reachable.add(str(Path(f"/proc/{process}/fd/{first}").stat().st_ino))
            return 0
        if call == _CONNECT[self.machine]:
            address = _read(process, arguments[1], min(arguments[2], _PATH_MAX))
            return 0 if self._may_reach(address) else errno.ECONNREFUSED
        if call == _IO_URING_SETUP[self.machine]:
            # A ring can connect with no system call. Its users do without it on older kernels.
            return errno.ENOSYS
        if call in _BY_PATH[self.machine]:
            return self._refusal_of_file(process, _AT_CWD, arguments[0])
        path = arguments[1] if call in _BY_BOTH[self.machine] else 0
        return self._refusal_of_file(process, first, path)

    def _may_reach(self, address: bytes) -> bool:
        (family,) = struct.unpack_from("H", address)
        if family == socket.AF_UNIX:
            path = address[2:].partition(b"\0")[0] or address[2:].replace(b"\0", b"@")
            return self._is_listening(os.fsdecode(path))
        if family not in (socket.AF_INET, socket.AF_INET6):
            return family in (socket.AF_UNSPEC, socket.AF_NETLINK)
        host = str(
            ipaddress.ip_address(address[4:8] if family == socket.AF_INET else address[8:24])
        )
        port = int.from_bytes(address[2:4])
        if self._is_listening(port) and _is_this_machine(host, family):
            self.refused.pop(port, None)
            return True
        self.refused[port] = host
        return False

    def _is_listening(self, place: int | str) -> bool:
        return any(at == place and inode in self.reachable for at, inode in _listeners())

    def _refusal_of_file(self, process: int, folder: int, path: int) -> int:
        name = os.fsdecode(_read(process, path, _PATH_MAX).partition(b"\0")[0]) if path else ""
        start = Path(f"/proc/{process}", "cwd" if folder == _AT_CWD else f"fd/{folder}")
        file = Path(os.path.realpath(start / name.replace("/proc/self/", f"/proc/{process}/")))
        return (
            errno.EPERM if file.exists() and not any(map(file.is_relative_to, self.folders)) else 0
        )
