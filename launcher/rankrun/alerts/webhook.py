"""`--webhook`: posts an event. The URL is a secret, so no part of it appears in an error."""

import base64
import http.client
import re
import ssl
import string
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import wait
from urllib.parse import quote, unquote_to_bytes, urlsplit

from rankrun._version import __version__
from rankrun.alerts.delivery import POLL_SECONDS, DeliveryError
from rankrun_preflight.threads import start_thread

_SOCKET_SECONDS = 10
_TEMPORARY_STATUSES = (408, 429, 500, 502, 503, 504)
_LOOPBACK = re.compile(r"localhost|127\.[0-9.]+|::1")
# Slack explains a refusal with a word such as channel_is_archived. A longer answer may repeat the URL.
_ERROR_WORD = re.compile(rb"[a-z]{1,20}(_[a-z]{1,20}){1,5}")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Following a redirect would turn the POST into a GET, or take the event to another host."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class Webhook:
    name, option = "the webhook", "--webhook"

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._host = parts.hostname or ""
        self._headers = {"Content-Type": "application/json", "User-Agent": f"rankrun/{__version__}"}
        login, _, address = parts.netloc.rpartition("@")
        if login:
            credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            self._headers["Authorization"] = f"Basic {base64.b64encode(credentials).decode()}"
        path, query = (quote(part, safe=string.punctuation) for part in (parts.path, parts.query))
        self._url = parts._replace(netloc=address, path=path, query=query, fragment="").geturl()
        # A proxy cannot reach this host's loopback address. Without a table, urllib reads https_proxy.
        proxies: dict[str, str] | None = {} if _LOOPBACK.fullmatch(self._host) else None
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies), _NoRedirects)

    def send(self, body: bytes, is_late: Callable[[], bool]) -> None:
        # A socket's timeout covers neither the lookup of a name nor an answer that trickles in.
        posting = start_thread(lambda: self._post(body))
        while not wait([posting], POLL_SECONDS).done:
            if is_late():
                raise DeliveryError("it did not answer in time")
        posting.result()

    def _post(self, body: bytes) -> None:
        try:
            self._opener.open(
                urllib.request.Request(self._url, body, self._headers), None, _SOCKET_SECONDS
            ).close()
        except urllib.error.HTTPError as answer:
            with answer:
                raise self._refusal(answer) from None
        except urllib.error.URLError as error:  # the request has not been sent
            may_retry = not isinstance(error.reason, ssl.SSLCertVerificationError)
            raise DeliveryError(f"cannot reach it: {self._describe(error.reason)}", may_retry) from None
        except OSError as error:
            raise DeliveryError(f"it did not answer: {self._describe(error)}") from None
        except (http.client.HTTPException, ValueError) as error:  # their texts may quote the URL
            raise DeliveryError(f"the HTTP request failed with {type(error).__name__}") from None

    def _refusal(self, answer: urllib.error.HTTPError) -> DeliveryError:
        reason = f"it answered with HTTP status {answer.code}"
        if 300 <= answer.code < 400:
            return DeliveryError(f"{reason}; redirects are not followed, so give the final URL")
        if answer.code in _TEMPORARY_STATUSES:
            retry_after = answer.headers.get("Retry-After", "")
            return DeliveryError(
                reason, True, int(retry_after) if re.fullmatch("[0-9]{1,9}", retry_after) else 0
            )
        try:
            word = _ERROR_WORD.fullmatch(answer.read(200).strip())
        except (OSError, http.client.HTTPException):
            word = None
        if word and word[0].decode() not in self._url:
            reason += f" ({word[0].decode()})"
        return DeliveryError(reason)

    def _describe(self, error: object) -> str:
        if isinstance(error, ssl.SSLCertVerificationError):
            error = f"its certificate was rejected: {error.verify_message}"
        text = str(getattr(error, "strerror", None) or error).replace(self._host, "...")
        return text[:1].lower() + text[1:]
