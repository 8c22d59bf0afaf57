"""Gives Python code a network that holds only the rehearsal, and a clear error for anything beyond it.

A seccomp filter cannot read an address, so it refuses internet sockets altogether. A script still expects to
bind a port, so each of its internet sockets is a Unix socket underneath, with an abstract name for the port.
"""

import errno
import os
import zlib
from typing import Any
from weakref import WeakKeyDictionary

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.sandbox import overlay

_LOOPBACK = "127.0.0.1"
_FREE_PORTS = range(32768, 61000)


def block(socket: Any) -> None:
    _keep_names_local(socket)
    _keep_sockets_local(socket)


def _refusal(destination: object) -> str:
    journal.note(f"the network is blocked, so {destination} was not reached")
    return f"The rehearsal blocks the network, so {destination} is out of reach. --allow-network lifts this"


def _is_local(host: Any) -> bool:
    name = os.fsdecode(host or "").lower()
    is_loopback = name.startswith("127.") and name.replace(".", "").isdecimal()
    return is_loopback or name in ("", "localhost", "0.0.0.0", "::", "::1", os.uname().nodename.lower())


def _keep_names_local(socket: Any) -> None:
    getaddrinfo, getnameinfo = socket.getaddrinfo, socket.getnameinfo

    def addresses(
        host: Any, port: Any, family: int = 0, type: int = 0, proto: int = 0, flags: int = 0
    ) -> Any:
        flags = flags & ~socket.AI_ADDRCONFIG | socket.AI_NUMERICHOST
        try:
            return getaddrinfo(host, port, family, type, proto, flags)
        except socket.gaierror:
            if not _is_local(host):
                raise socket.gaierror(socket.EAI_NONAME, _refusal(os.fsdecode(host))) from None
        return getaddrinfo(
            "::1" if family == socket.AF_INET6 else _LOOPBACK, port, family, type, proto, flags
        )

    def address_of(host: Any) -> Any:
        return addresses(host, None, socket.AF_INET)[0][4][0]

    def name_of(host: Any) -> Any:
        if not _is_local(host):
            raise socket.herror(1, _refusal(host))
        return socket.gethostname(), [], [_LOOPBACK]

    socket.getaddrinfo, socket.gethostbyname, socket.gethostbyaddr = addresses, address_of, name_of
    socket.gethostbyname_ex = lambda host: (host, [], [address_of(host)])
    socket.getnameinfo = lambda address, flags: getnameinfo(address, flags | socket.NI_NUMERICHOST)


def _keep_sockets_local(socket: Any) -> None:
    native, initialize, true_family = socket.SocketType, socket.socket.__init__, socket.socket.family
    families: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
    prefix = f"\0rankrun-{zlib.crc32(os.fsencode(overlay.find('/').shadow)):x}-"

    def create(
        self: Any, family: int = -1, type: int = -1, proto: int = -1, fileno: int | None = None
    ) -> None:
        if family == -1 and fileno is None:
            family = socket.AF_INET
        if family not in (socket.AF_INET, socket.AF_INET6):
            initialize(self, family, type, proto, fileno)
            return
        initialize(self, socket.AF_UNIX, type, 0, fileno)
        families[self] = socket.AddressFamily(family)

    def outward(self: Any, name: Any) -> tuple[Any, ...]:
        text = os.fsdecode(name or "")
        port = int(text[len(prefix) :]) if text.startswith(prefix) else 0
        return (_LOOPBACK, port) if families[self] == socket.AF_INET else ("::1", port, 0, 0)

    def inward(address: Any) -> str:
        if not _is_local(address[0]):
            raise OSError(errno.ENETUNREACH, _refusal(f"{address[0]}:{address[1]}"))
        return f"{prefix}{address[1]}"

    def bind(self: Any, address: Any) -> None:
        # Not the first free one: a script that asks twice expects two ports.
        start = int.from_bytes(os.urandom(2), "big") % (len(_FREE_PORTS) - 100)
        ports = [address[1]] if address[1] else _FREE_PORTS[start:]
        for port in ports:
            try:
                native.bind(self, f"{prefix}{port}")
                return
            except OSError as error:
                if error.errno != errno.EADDRINUSE or port == ports[-1]:
                    raise

    def connect(self: Any, address: Any) -> None:
        if self.type == socket.SOCK_DGRAM and not _is_local(address[0]):
            return  # sends nothing: it is how scripts ask for their own address
        try:
            native.connect(self, inward(address))
        except ConnectionRefusedError:
            raise OSError(errno.ECONNREFUSED, _refusal(f"{address[0]}:{address[1]}")) from None

    def connect_ex(self: Any, address: Any) -> int:
        """Scripts probe for a free port with this, which is not worth a note."""
        return int(native.connect_ex(self, inward(address))) if _is_local(address[0]) else errno.ENETUNREACH

    def sendto(self: Any, *arguments: Any) -> Any:
        return native.sendto(self, *arguments[:-1], inward(arguments[-1]))

    def setsockopt(self: Any, level: int, option: int, *value: Any) -> None:
        if level == socket.SOL_SOCKET and option != socket.SO_REUSEPORT:
            native.setsockopt(self, level, option, *value)

    def with_sender(receive: Any) -> Any:
        def call(self: Any, *arguments: Any) -> Any:
            received, sender = receive(self, *arguments)
            return received, outward(self, sender)

        return call

    def replace(name: str, method: Any) -> None:
        usual = getattr(socket.socket, name)
        setattr(socket.socket, name, lambda self, *rest: (method if self in families else usual)(self, *rest))

    for method in (bind, connect, connect_ex, sendto, setsockopt):
        replace(method.__name__, method)
    replace("_accept", with_sender(native._accept))
    replace("recvfrom", with_sender(native.recvfrom))
    replace("getsockname", lambda self: outward(self, native.getsockname(self)))
    replace("getpeername", lambda self: outward(self, native.getpeername(self)))
    socket.socket.__init__ = create
    socket.socket.family = property(lambda self: families.get(self) or true_family.fget(self))
