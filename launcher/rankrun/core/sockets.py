"""TCP helpers: listening, choosing a port, and noticing that a peer has gone silent."""

import contextlib
import ipaddress
import os
import random
import socket
import struct
import tempfile

from rankrun_preflight.findings import Finding


def listen(port: int) -> socket.socket:
    """Listens on every interface, as torch's store does."""
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server(("", port), backlog=4096)


def free_port(wanted: int) -> int:
    """Returns the wanted port, or any free one for 0. Raises OSError if it cannot be bound."""
    with listen(wanted) as sock:
        return int(sock.getsockname()[1])


def spare_port(preferred: int | None) -> int:
    """A free port that another process will bind some seconds from now.

    It is below the ephemeral range, so that no outgoing connection takes it meanwhile.
    """
    for port in filter(None, [preferred, *random.sample(range(20000, 29400), 20)]):
        with contextlib.suppress(OSError):
            return free_port(port)
    return free_port(0)


def is_local(host: str) -> bool:
    """Whether a name or an address leads to this machine. It may wait for a name server."""
    if host == socket.gethostname():
        return True
    with contextlib.suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            # Connecting a datagram socket sends nothing; it only picks the address to send from.
            with contextlib.suppress(OSError), socket.socket(family, kind) as sock:
                sock.connect(address)
                source = sock.getsockname()[0]
                if source == address[0] or ipaddress.ip_address(source).is_loopback:
                    return True
    return False


def port_in_use(port: int, error: OSError) -> Finding:
    host = socket.gethostname()
    reason = _describe_holder(port) or str(error.strerror).partition(" (")[0].lower()
    fix = "end what holds it, or choose another port. On one node, leave the port out to get a free one."
    return Finding(
        "port-in-use", "error", f"cannot listen on port {port} on {host}: {reason}", fix, hosts=(host,)
    )


def _describe_holder(port: int) -> str:
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.laddr[1:] == (port,) and connection.pid:
                process = psutil.Process(connection.pid)
                return f"process {process.pid} ({process.name()}, user {process.username()}) holds it"
    return ""


# A lost host is detected by TCP keepalive, because the kernel still answers for a launcher that is only busy
# or suspended. Such a launcher is found by job/heartbeat.py.

_DEFAULT_SECONDS, _MIN_SECONDS, _MAX_SECONDS = 30, 4, 86400
# Three fields of Linux's `struct tcp_info`: retransmits, and the milliseconds since the last data and ACK.
_TCP_INFO = struct.Struct("2xB49xII")


def host_timeout() -> int:
    """The host timeout: the seconds of silence after which a host counts as lost."""
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        return min(max(round(float(os.environ["RANKRUN_HOST_TIMEOUT"])), _MIN_SECONDS), _MAX_SECONDS)
    return _DEFAULT_SECONDS


def keep_alive(connection: socket.socket) -> None:
    """Makes the kernel close the connection once the peer has been silent for the host timeout."""
    seconds = host_timeout()
    interval = max(1, seconds // 15)
    options = {
        "TCP_KEEPIDLE": interval,
        "TCP_KEEPINTVL": interval,
        "TCP_KEEPCNT": seconds // interval,
        "TCP_USER_TIMEOUT": seconds * 1000,
    }
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in options.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def is_going_silent(connection: socket.socket) -> bool:
    """Whether the peer has been silent for more than half of the host timeout."""
    return min(_tcp_info(connection)[1:]) > host_timeout() * 500


def retransmissions(connection: socket.socket) -> int:
    """How often in a row the kernel has sent the same data again."""
    return _tcp_info(connection)[0]


def _tcp_info(connection: socket.socket) -> tuple[int, ...]:
    with contextlib.suppress(OSError, AttributeError, struct.error):
        return _TCP_INFO.unpack(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))
    return 0, 0, 0


def socket_parent() -> str:
    """Where to make a private directory whose path is short enough for a Unix socket."""
    parent = tempfile.gettempdir()
    return parent if len(parent) <= 70 else "/tmp"
