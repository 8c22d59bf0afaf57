"""Starts launchers through ssh, on the hosts that --hosts or --hostfile names."""

import re
import shlex
import socket

from rankrun.core import sockets
from rankrun.platforms.base import (
    OptionError,
    RemoteHosts,
    StartRequest,
    Transport,
    launcher_argv,
    name_nodes_asked_for,
)
from rankrun.platforms.hostlist import read_hostfile

_CONNECT_SECONDS, _KEEPALIVE_SECONDS = 7, 5
_STALLED_HANDSHAKE = re.compile(r"^Connection to \S+ port \d+ timed out", re.MULTILINE)
_SLOW_LOGIN = "If logging in is slow, raise --join-timeout."


def allocate(request: StartRequest) -> RemoteHosts:
    if request.hosts:
        listed = request.hosts
    elif request.hostfile:
        listed = read_hostfile(request.hostfile)
    else:
        raise ValueError("name the hosts with --hosts or --hostfile")
    needed = request.min_nnodes or request.nnodes or 0
    if needed > len(listed):
        asked = name_nodes_asked_for(needed, request.spares)
        raise OptionError("nnodes", f"it asks for {asked}, and only {len(listed)} are listed")
    hosts = listed[: request.nnodes]
    ssh = ["ssh", *ssh_options(request.join_timeout or _CONNECT_SECONDS)]
    transports = []
    for node, host in enumerate(hosts):
        argv = launcher_argv(request.python, node)
        if host.name not in ("localhost", socket.gethostname()):
            argv = [*ssh, host.name, f"exec {shlex.join(argv)}"]
        transports.append(Transport(argv, range(node, node + 1)))
    return RemoteHosts("ssh", hosts, transports)


def start_advice(output: str) -> str:
    if _STALLED_HANDSHAKE.search(output):
        return f"check the MTU: ssh connected, and then stalled at its first large packet. {_SLOW_LOGIN}"
    return f"check that ssh can run a command there without a prompt. {_SLOW_LOGIN}"


def ssh_options(connect_seconds: float) -> list[str]:
    options = {
        "BatchMode": "yes",  # many hosts cannot share one password prompt
        "ConnectTimeout": max(1, round(connect_seconds)),
        "ServerAliveInterval": _KEEPALIVE_SECONDS,  # this also limits how long the key exchange may take
        "ServerAliveCountMax": max(2, round(sockets.host_timeout() / _KEEPALIVE_SECONDS)),
    }
    return ["-T", *(f"-o{name}={value}" for name, value in options.items())]
