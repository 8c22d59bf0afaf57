"""Connections to the control port that do not come from the job's launchers change nothing."""

import contextlib
import socket

from harness import eventually
from harness.launching import free_port
from rankrun.protocol.connection import encode
from rankrun.protocol.messages import PROTOCOL, AuthRequest, Interrupt

NOISE = [
    b"",
    b"GET / HTTP/1.1\r\n\r\n",
    b"\0\0\0\x04\xff\xfe\xfd\xfc",
    b"\0\0\0\x09{",
    (1 << 20).to_bytes(4, "big") + bytes(1 << 20),
    encode(Interrupt(15)),
    encode(AuthRequest(PROTOCOL, "another job", "", "")),
]


def test_unrelated_connections_to_the_control_port_change_nothing(lab):
    lab.script("print('ran')")
    port = free_port()
    meeting = f"--nnodes 2 --master-port {port}"
    first = lab.start(f"{meeting} --node-rank 0 job.py")

    def connect():
        with contextlib.suppress(OSError):
            return socket.create_connection(("127.0.0.1", port))

    with contextlib.ExitStack() as connections:
        for noise in NOISE:
            connection = connections.enter_context(eventually(connect))
            with contextlib.suppress(OSError):
                connection.sendall(noise)
        for node in (lab.start(f"{meeting} --node-rank 1 job.py"), first):
            assert (node.ends().out, node.report["findings"]) == ("ran\n", [])
            assert "Traceback" not in node.err
