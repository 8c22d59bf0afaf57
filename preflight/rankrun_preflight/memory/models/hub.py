"""Downloads one config from the Hugging Face hub.

This uses urllib rather than huggingface_hub, to hold the whole request to one short deadline, to limit its
size, and to keep the token out of error messages.
"""

import http.client
import os
import re
import urllib.error
import urllib.request
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlsplit

from rankrun_preflight.memory.models.config import (
    MAX_FILE_BYTES,
    HubUnavailableError,
    ModelConfig,
    ModelError,
    parse_config,
)
from rankrun_preflight.memory.models.source import hub_home
from rankrun_preflight.threads import DeadlineError, run_with_deadline
from rankrun_preflight.userfiles import UnreadableFileError, read_text

TIMEOUT_SECONDS = 5.0


def fetch_config(repository: str, revision: str, file: str) -> ModelConfig | None:
    """The config in that file of the repository; None if there is no such file."""
    endpoint = _endpoint()
    request = urllib.request.Request(f"{endpoint}/{repository}/resolve/{quote(revision, safe='')}/{file}")
    request.add_header("User-Agent", "rankrun")
    if token := _token():
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    try:
        data = _download_in_time(request)
    except urllib.error.HTTPError as error:
        error.close()
        code = error.headers.get("X-Error-Code", "")
        if error.code == 404 and code not in ("RepoNotFound", "RevisionNotFound"):
            return None
        raise _http_error(repository, revision, error.code, code, bool(token)) from None
    except (OSError, ValueError, http.client.HTTPException, DeadlineError) as error:
        raise HubUnavailableError(
            f"{repository} is not a file or directory, and the hub at {endpoint} cannot be reached "
            f"({_cause(error)}); give the model's config.json instead"
        ) from None
    shown = f"{repository}/{file}"
    if len(data) > MAX_FILE_BYTES:
        raise ModelError(f"{shown} is larger than the limit of {MAX_FILE_BYTES // 1024} KiB")
    return parse_config(data.decode("utf-8-sig", "replace"), shown)


def _endpoint() -> str:
    endpoint = os.environ.get("HF_ENDPOINT", "").strip().rstrip("/") or "https://huggingface.co"
    if not re.fullmatch(r"https?://(\[[\w:]+\]|[\w.-]+)(:\d+)?(/[\w./~-]*)?", endpoint):
        raise HubUnavailableError("HF_ENDPOINT must be an http:// or https:// address without a password")
    return endpoint


def _token() -> str:
    token = os.environ.get("HF_TOKEN", "").strip()
    if not token:
        with suppress(UnreadableFileError):  # where `hf auth login` keeps it
            token = read_text(os.environ.get("HF_TOKEN_PATH") or os.path.join(hub_home(), "token")).strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise HubUnavailableError("the hub token (HF_TOKEN) contains a space or an invalid character")
    return token


class _SameHostRedirectHandler(urllib.request.HTTPRedirectHandler):
    """Passes the token on in a redirect only to the same scheme, host and port."""

    def redirect_request(self, *arguments: Any, **named: Any) -> Any:
        request, following = arguments[0], super().redirect_request(*arguments, **named)
        token = request.get_header("Authorization")
        if following and token and urlsplit(following.full_url)[:2] == urlsplit(request.full_url)[:2]:
            following.add_unredirected_header("Authorization", token)
        return following


def _download_in_time(request: urllib.request.Request) -> bytes:
    """Downloads in a thread, since a socket's timeout covers neither DNS nor a slow trickle of data."""

    def download() -> bytes:
        opener = urllib.request.build_opener(_SameHostRedirectHandler)
        with opener.open(request, timeout=TIMEOUT_SECONDS) as answer:
            data: bytes = answer.read(MAX_FILE_BYTES + 1)
        return data

    return run_with_deadline(download, TIMEOUT_SECONDS)


def _cause(error: Exception) -> str:
    """The cause in the system's words or ours, since the server's own could repeat the token."""
    reason = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(reason, TimeoutError | DeadlineError):
        return f"no answer in {TIMEOUT_SECONDS:g} s"
    return getattr(reason, "strerror", None) or type(reason).__name__


def _http_error(repository: str, revision: str, status: int, code: str, has_token: bool) -> ModelError:
    token = "use a token that may read it" if has_token else "set HF_TOKEN"
    if code == "GatedRepo":
        return HubUnavailableError(f"{repository} is gated: accept its terms on the hub and {token}")
    if code == "RevisionNotFound":
        return ModelError(f"{repository} has no revision {revision} on the hub")
    if status in (401, 404):  # the hub answers alike for a missing model and a private one
        return ModelError(
            f"{repository} is not a file, a directory or a model on the hub; if it is private, {token}"
        )
    return HubUnavailableError(
        f"{repository} is not a file or directory, and the hub answered HTTP {status}; "
        "give its config.json instead"
    )
