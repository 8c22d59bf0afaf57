"""Reads printed Python tracebacks."""

import re

from rankrun_preflight.findings import Location

_HEADER = "Traceback (most recent call last):"
_FRAME = re.compile(r'^[ |]*File "(.+)", line (\d{1,9})', re.MULTILINE)
_LIBRARY = re.compile(
    r"^<|/(site|dist)-packages/|/lib(64)?/python\d\.\d+t?/|/rankrun/(inrank|inside|_spawn|spawning)/|\.(pyx|pxi|pxd)$"
)
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# What the frameworks say when a peer has gone. A dropped download is a cause, not an echo,
# so the line must also name a collective library.
# Both are in lower case, since ignoring case is slow.
_LIBRARY_NAMED = re.compile(
    r"\bgloo\b|\bnccl\b|nccl[a-z]+error|processgroup|c10d|tcpstore"
    r"|dist\w*error|coordination.service|jax distributed"
)
_PEER_GONE = re.compile(
    r"connection (was likely )?(closed|reset|refused)|broken pipe|read error|socket (unexpectedly )?closed"
    r"|remote process exited|ncclremoteerror|timed out|operation timeout|failed to recv"
    r"|communicator was aborted|another task|tasks? (died|crashed)|detected fatal errors"
)
_OF_A_FRAME = ("    ", '  File "', _HEADER)
# The libraries' own chatter, and errors of kinds that they never raise.
_NOT_AN_ERROR = re.compile(r"\[[WI]\d* |NCCL INFO|^[\w.]*(Connection\w*|Timeout|OS|URL)Error")
_MAX_LOCATIONS = 5


def plain(text: str) -> str:
    """Without colours, and without the prefix that torch puts on each line."""
    text = _COLOUR.sub("", text)
    return _RANK_PREFIX.sub("", text) if "[rank" in text else text


def last_traceback(text: str) -> str:
    start = text.rfind(_HEADER)
    return plain(text[start:]) if start >= 0 else ""


def user_locations(text: str) -> tuple[Location, ...]:
    """The user's own lines in a traceback or a stack, innermost first."""
    frames = [Location(file, int(line)) for file, line in _FRAME.findall(last_traceback(text) or text)]
    own = [frame for frame in reversed(frames) if not _LIBRARY.search(frame.file)]
    return tuple(dict.fromkeys(own or frames[-1:]))[:_MAX_LOCATIONS]


def summary(traceback: str) -> str:
    """The line that gives the exception's type and message."""
    lines = (last_traceback(traceback) or traceback).splitlines()
    return next((line for line in lines if line[:1].strip() and line != _HEADER), "".join(lines[-1:]).strip())


def echo_line(text: str) -> str:
    """The line that shows a failure to be a mere echo of a peer's, if there is one."""
    for line in (line for line in plain(text).splitlines() if not line.startswith(_OF_A_FRAME)):
        gone = _LIBRARY_NAMED.search(lowered := line.lower()) and _PEER_GONE.search(lowered)
        if gone and not _NOT_AN_ERROR.search(line):
            return line[gone.start() :].split(". ")[0]
    return ""
