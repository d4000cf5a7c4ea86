"""The guard of a dry plan, around programs that start quickly."""

import os
import socket
import sys

from torchtpu._commands.seccomp import Supervisor

SCRIPT = """
import os, socket, sys
allowed, other, scratch, checkpoint = sys.argv[1:]
with socket.create_server(("127.0.0.1", 0)) as own:
    socket.create_connection(own.getsockname())
socket.create_connection(("127.0.0.1", allowed))
os.chmod(scratch, 0o700)
for attempt in (
    lambda: socket.create_connection(("127.0.0.1", other)),
    lambda: socket.socket(type=socket.SOCK_DGRAM),
    lambda: os.chmod(checkpoint, 0),
    lambda: os.fchmod(os.open(checkpoint, os.O_RDONLY), 0),
    lambda: os.utime(checkpoint, (0, 0)),
):
    try:
        attempt()
    except (ConnectionRefusedError, PermissionError):
        continue
    sys.exit(f"line {attempt.__code__.co_firstlineno} was allowed")
"""


def test_a_supervised_process_reaches_only_itself_and_what_it_was_given(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (checkpoint := tmp_path / "best.pt").touch()
    loopback = "127.0.0.1", 0
    with socket.create_server(loopback) as allowed, socket.create_server(loopback) as other:
        ports = [each.getsockname()[1] for each in (allowed, other)]
        supervisor = Supervisor([scratch], [allowed])
        command = [sys.executable, "-S", "-c", SCRIPT, *map(str, (*ports, scratch, checkpoint))]
        assert supervisor.start(command, dict(os.environ)).wait() == 0
        # The process that has started it is as free as before.
        socket.create_connection(other.getsockname()).close()
    assert supervisor.refused == {ports[1]: "127.0.0.1"}
