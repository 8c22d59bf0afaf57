"""Keeps a rehearsed script off the network, or to downloads only, and turns experiment trackers off.

A seccomp filter cannot inspect addresses, so it denies all internet sockets. Scripts still expect to bind a
port, so each internet socket that Python creates is really a Unix socket, with an abstract name for its port.
Other destinations get a clear error.
"""

import errno
import os
import zlib
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

from rankrun.rehearsal.worker import recorder
from rankrun.rehearsal.worker.imports import after_import
from rankrun.rehearsal.worker.sandbox import overlay

_LOOPBACK = "127.0.0.1"
_FREE_PORTS = range(32768, 61000)


def block(socket: Any) -> None:
    """Patches the `socket` module so that only the rehearsal's own ports can be reached."""
    _patch_name_lookups(socket)
    _LocalSockets(socket).install()


def _note_blocked(destination: object) -> str:
    """Notes a blocked destination in the report, and returns the message for the script's error."""
    recorder.note(f"the network is blocked, so {destination} was not reached")
    return f"The rehearsal blocks the network, so {destination} is unreachable. Use --allow-network"


def _is_local(host: Any) -> bool:
    name = os.fsdecode(host or "").lower()
    is_loopback = name.startswith("127.") and name.replace(".", "").isdecimal()
    return is_loopback or name in ("", "localhost", "0.0.0.0", "::", "::1", os.uname().nodename.lower())


def _patch_name_lookups(socket: Any) -> None:
    getaddrinfo, getnameinfo = socket.getaddrinfo, socket.getnameinfo

    def addresses(
        host: Any, port: Any, family: int = 0, type: int = 0, proto: int = 0, flags: int = 0
    ) -> Any:
        flags = flags & ~socket.AI_ADDRCONFIG | socket.AI_NUMERICHOST
        try:
            return getaddrinfo(host, port, family, type, proto, flags)
        except socket.gaierror:
            if not _is_local(host):
                raise socket.gaierror(socket.EAI_NONAME, _note_blocked(os.fsdecode(host))) from None
        return getaddrinfo(
            "::1" if family == socket.AF_INET6 else _LOOPBACK, port, family, type, proto, flags
        )

    def address_of(host: Any) -> Any:
        return addresses(host, None, socket.AF_INET)[0][4][0]

    def name_of(host: Any) -> Any:
        if not _is_local(host):
            raise socket.herror(1, _note_blocked(host))
        return socket.gethostname(), [], [_LOOPBACK]

    socket.getaddrinfo, socket.gethostbyname, socket.gethostbyaddr = addresses, address_of, name_of
    socket.gethostbyname_ex = lambda host: (host, [], [address_of(host)])
    socket.getnameinfo = lambda address, flags: getnameinfo(address, flags | socket.NI_NUMERICHOST)


class _LocalSockets:
    """Implements internet sockets on Unix sockets. The methods mirror those of `socket.socket`."""

    def __init__(self, socket: Any) -> None:
        self._socket, self._native = socket, socket.SocketType
        self._original_init = socket.socket.__init__
        # The family that the script asked for, for each socket that is really a Unix socket.
        self._families: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._prefix = f"\0rankrun-{zlib.crc32(os.fsencode(overlay.find('/').upper)):x}-"

    def install(self) -> None:
        native, socket_class = self._native, self._socket.socket
        methods: dict[str, Any] = {
            "bind": self._bind,
            "connect": self._connect,
            "connect_ex": self._connect_ex,
            "sendto": self._sendto,
            "setsockopt": self._setsockopt,
            "_accept": partial(self._receive, native._accept),
            "recvfrom": partial(self._receive, native.recvfrom),
            "getsockname": lambda sock: self._to_internet(sock, native.getsockname(sock)),
            "getpeername": lambda sock: self._to_internet(sock, native.getpeername(sock)),
        }
        for name, method in methods.items():
            setattr(socket_class, name, self._for_internet_sockets(method, getattr(socket_class, name)))
        real_family = socket_class.family
        socket_class.__init__ = lambda sock, *args, **kwargs: self._init(sock, *args, **kwargs)
        socket_class.family = property(lambda sock: self._families.get(sock) or real_family.fget(sock))

    def _for_internet_sockets(self, method: Any, original: Any) -> Any:
        def call(sock: Any, *arguments: Any) -> Any:
            if sock in self._families:
                return method(sock, *arguments)
            return original(sock, *arguments)

        return call

    def _to_internet(self, sock: Any, name: Any) -> tuple[Any, ...]:
        text = os.fsdecode(name or "")
        port = int(text[len(self._prefix) :]) if text.startswith(self._prefix) else 0
        return (_LOOPBACK, port) if self._families[sock] == self._socket.AF_INET else ("::1", port, 0, 0)

    def _to_unix(self, address: Any) -> str:
        if not _is_local(address[0]):
            raise OSError(errno.ENETUNREACH, _note_blocked(f"{address[0]}:{address[1]}"))
        return f"{self._prefix}{address[1]}"

    def _init(
        self, sock: Any, family: int = -1, type: int = -1, proto: int = -1, fileno: int | None = None
    ) -> None:
        socket = self._socket
        if family == -1 and fileno is None:
            family = socket.AF_INET
        if family not in (socket.AF_INET, socket.AF_INET6):
            self._original_init(sock, family, type, proto, fileno)
            return
        self._original_init(sock, socket.AF_UNIX, type, 0, fileno)
        self._families[sock] = socket.AddressFamily(family)

    def _bind(self, sock: Any, address: Any) -> None:
        # Port 0 gets a random free port, because a script that asks twice expects two different ones.
        start = int.from_bytes(os.urandom(2), "big") % (len(_FREE_PORTS) - 100)
        ports = [address[1]] if address[1] else _FREE_PORTS[start:]
        for port in ports:
            try:
                self._native.bind(sock, f"{self._prefix}{port}")
                return
            except OSError as error:
                if error.errno != errno.EADDRINUSE or port == ports[-1]:
                    raise

    def _connect(self, sock: Any, address: Any) -> None:
        if sock.type == self._socket.SOCK_DGRAM and not _is_local(address[0]):
            return  # this sends nothing, and is how scripts find their own address
        try:
            self._native.connect(sock, self._to_unix(address))
        except ConnectionRefusedError:
            raise OSError(errno.ECONNREFUSED, _note_blocked(f"{address[0]}:{address[1]}")) from None

    def _connect_ex(self, sock: Any, address: Any) -> int:
        """Scripts use this to probe for a free port, so a failure gets no note."""
        if not _is_local(address[0]):
            return errno.ENETUNREACH
        return int(self._native.connect_ex(sock, self._to_unix(address)))

    def _sendto(self, sock: Any, *arguments: Any) -> Any:
        return self._native.sendto(sock, *arguments[:-1], self._to_unix(arguments[-1]))

    def _setsockopt(self, sock: Any, level: int, option: int, *value: Any) -> None:
        """Ignores the options that a Unix socket would reject."""
        if level == self._socket.SOL_SOCKET and option != self._socket.SO_REUSEPORT:
            self._native.setsockopt(sock, level, option, *value)

    def _receive(self, receive: Any, sock: Any, *arguments: Any) -> Any:
        received, sender = receive(sock, *arguments)
        return received, self._to_internet(sock, sender)


# --- With --allow-network: downloads only ---


_READING_METHODS = ("GET", "HEAD", "OPTIONS")


def block_uploads() -> None:
    """Limits Python's HTTP clients to downloads.

    This one rule covers the Hugging Face Hub, object stores, trackers and chat webhooks.
    """
    after_import("http.client", lambda module: _guard_method(module.HTTPConnection, "putrequest"))
    after_import("aiohttp.client", lambda module: _guard_method(module.ClientSession, "_request"))
    for name in ("httpx", "httpx2"):
        after_import(name, _guard_httpx)


def _guard_method(client: Any, name: str) -> None:
    request = getattr(client, name)

    @wraps(request)
    def guarded(self: Any, method: str, url: Any, *arguments: Any, **options: Any) -> Any:
        _require_download(method, url)
        return request(self, method, url, *arguments, **options)

    setattr(client, name, guarded)


def _guard_httpx(httpx: Any) -> None:
    def guard(send: Any) -> Any:
        @wraps(send)
        def guarded(self: Any, request: Any, **options: Any) -> Any:
            _require_download(request.method, request.url)
            return send(self, request, **options)

        return guarded

    for client in (httpx.Client, httpx.AsyncClient):
        client.send = guard(client.send)


def _require_download(method: str, url: object) -> None:
    method, path = method.upper(), str(url).partition("?")[0]
    # These only read: clouds return credentials at /token, and the Hub describes files at /paths-info/.
    is_token_request = method in ("POST", "PUT") and path.endswith("/token")
    if method in _READING_METHODS or is_token_request or (method == "POST" and "/paths-info/" in path):
        return
    # The URL stays out of the report, because a webhook's URL is its secret.
    recorder.note(f"an HTTP {method} request was blocked, because a rehearsal only downloads")
    raise OSError(
        errno.EPERM, f"A rehearsal only downloads, even with --allow-network, so this {method} is blocked"
    )


# --- Experiment trackers, which must neither log a run nor wait for a service ---


_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",  # Xet downloads in native code, which bypasses the overlay
}
_HUB_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "TRANSFORMERS_OFFLINE": "1"}
_TRACKER_DIRECTORIES = ("COMET_OFFLINE_DIRECTORY", "TRACKIO_DIR")
_REMOTE_TRACKER_VARIABLES = """MLFLOW_RUN_ID MLFLOW_EXPERIMENT_ID MLFLOW_REGISTRY_URI
    TRACKIO_SPACE_ID TRACKIO_DATASET_ID TRACKIO_BUCKET_ID TRACKIO_SERVER_URL TRACKIO_WEBHOOK_URL"""

# Arguments override environment variables, so they are replaced too: module, function, and new values.
_OVERRIDDEN_ARGUMENTS: list[tuple[str, str, dict[str, Any]]] = [
    ("wandb", "init", {"mode": "disabled"}),
    ("swanlab", "init", {"mode": "disabled"}),
    ("comet_ml", "start", {"online": False}),
    ("trackio", "init", dict.fromkeys(("space_id", "dataset_id", "bucket_id", "server_url", "webhook_url"))),
]
_SKIPPED_FUNCTIONS = [
    ("wandb", "login"),
    ("swanlab", "login"),
    ("comet_ml", "login"),
    ("mlflow", "set_tracking_uri"),
]


def disable_trackers_by_environment(directory: str, allows_network: bool) -> None:
    os.environ.update(_TRACKERS_OFF if allows_network else _TRACKERS_OFF | _HUB_OFFLINE)
    os.environ.update({name: os.path.join(directory, name.lower()) for name in _TRACKER_DIRECTORIES})
    os.environ["MLFLOW_TRACKING_URI"] = f"file://{directory}/mlflow"
    for name in _REMOTE_TRACKER_VARIABLES.split():
        os.environ.pop(name, None)


def disable_trackers_on_import() -> None:
    for module, name, overrides in _OVERRIDDEN_ARGUMENTS:
        after_import(module, partial(_override_arguments, name, overrides))
    for module, name in _SKIPPED_FUNCTIONS:
        after_import(module, partial(_skip_function, name))
    after_import("aim.sdk.repo_utils", _redirect_aim)


def _redirect_aim(module: Any) -> None:
    """Gives Aim a temporary repository, because it has no offline mode and writes from native code."""
    get_repo = module.get_repo
    module.get_repo = lambda repo: get_repo(os.path.join(os.environ["TMPDIR"], "aim"))


def _override_arguments(name: str, overrides: dict[str, Any], module: Any) -> None:
    if function := getattr(module, name, None):

        @wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            return function(*arguments, **{key: overrides.get(key, value) for key, value in options.items()})

        setattr(module, name, call)


def _skip_function(name: str, module: Any) -> None:
    setattr(module, name, lambda *arguments, **options: True)
