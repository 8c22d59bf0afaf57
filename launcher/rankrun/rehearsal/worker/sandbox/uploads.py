"""With the network allowed, keeps Python's HTTP clients to downloads.

One rule covers the Hugging Face Hub, object stores, trackers and chat hooks alike.
"""

import errno
from functools import wraps
from typing import Any

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.imports import after_import

_READING_METHODS = ("GET", "HEAD", "OPTIONS")


def refuse() -> None:
    after_import("http.client", lambda module: _guard(module.HTTPConnection, "putrequest"))
    after_import("aiohttp.client", lambda module: _guard(module.ClientSession, "_request"))
    for name in ("httpx", "httpx2"):
        after_import(name, _guard_httpx)


def _guard(client: Any, name: str) -> None:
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
    # The Hub describes files, and clouds hand out credentials, in answer to these.
    only_asks = method in ("POST", "PUT") and path.endswith("/token")
    if method in _READING_METHODS or only_asks or (method == "POST" and "/paths-info/" in path):
        return
    # The address stays out of the report, since that of a hook is its secret.
    journal.note(f"an HTTP {method} request was refused, as a rehearsal only downloads")
    raise OSError(
        errno.EPERM, f"A rehearsal only downloads, even with --allow-network, and refuses this {method}"
    )
