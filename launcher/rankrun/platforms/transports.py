"""The commands that start a launcher on each host. They hold nothing of the job: that goes by their input."""

import json
import re
import shlex
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rankrun.core import sockets
from rankrun.core.interpreter import argv_for
from rankrun.platforms import slurm
from rankrun.platforms.framing import launcher_argv
from rankrun.platforms.hostlist import Host
from rankrun_preflight.guard import quote

_CONNECT_SECONDS, _ALIVE_SECONDS = 7, 5
_GCLOUD_SECONDS = 120
_TPU_VM = ("compute", "tpus", "tpu-vm")


@dataclass(frozen=True)
class Transport:
    argv: Sequence[str]
    nodes: range
    environment: Mapping[str, str] | None = None


@dataclass(frozen=True)
class RemoteHosts:
    """`hosts` has a nameless entry for a node that is yet to be chosen."""

    platform: Literal["ssh", "slurm", "ray", "tpu-pod"]
    hosts: Sequence[Host]
    transports: Sequence[Transport]

    @property
    def own_files(self) -> bool:
        """Whether the hosts have an installation and a working folder of their own."""
        return self.platform in ("ray", "tpu-pod")


def through_ssh(hosts: Sequence[Host], python: str, patience: float | None) -> RemoteHosts:
    ssh = ["ssh", *_ssh_options(patience)]
    transports = []
    for node, host in enumerate(hosts):
        argv = launcher_argv(python, node)
        is_here = host.name in ("localhost", socket.gethostname())
        transports.append(
            Transport(
                argv if is_here else [*ssh, host.name, f"exec {shlex.join(argv)}"], range(node, node + 1)
            )
        )
    return RemoteHosts("ssh", hosts, transports)


def through_srun(environ: Mapping[str, str], held: slurm.Allocation, nnodes: int, python: str) -> RemoteHosts:
    srun, environment = slurm.srun(environ, held, nnodes)
    hosts = [
        Host(name, held.tasks[node] if held.tasks else None) for node, name in enumerate(held.hosts[:nnodes])
    ]
    return RemoteHosts(
        "slurm", hosts, [Transport([*srun, *launcher_argv(python, None)], range(nnodes), environment)]
    )


def through_ray(spec: dict[str, Any]) -> RemoteHosts:
    argv = argv_for(sys.executable, "rankrun.platforms.ray.main", json.dumps(spec))
    return RemoteHosts("ray", [Host("")] * spec["nnodes"], [Transport(argv, range(spec["nnodes"]))])


def through_gcloud(name: str, place: Sequence[str], routes: Sequence[str], python: str) -> RemoteHosts:
    """One gcloud for each worker: under `--worker=all` they would share one input. Raises ValueError."""
    addresses = _tpu_workers(name, place)
    track = ["alpha"] if "--tunnel-through-iap" in routes else []  # only that one has the option
    ssh = ["gcloud", *track, *_TPU_VM, "ssh", name, *place, *routes]
    transports = []
    for node in range(len(addresses)):
        command = shlex.join(launcher_argv(python, node))
        options = [f"--ssh-flag={option}" for option in _ssh_options(_GCLOUD_SECONDS)]
        argv = [*ssh, f"--worker={node}", *options, f"--command=exec {command}"]
        transports.append(Transport(argv, range(node, node + 1)))
    return RemoteHosts("tpu-pod", [Host(address) for address in addresses], transports)


def _ssh_options(patience: float | None) -> list[str]:
    options = {
        "BatchMode": "yes",  # many hosts cannot share one prompt
        "ConnectTimeout": max(1, round(patience or _CONNECT_SECONDS)),
        "ServerAliveInterval": _ALIVE_SECONDS,  # it also bounds the key exchange
        "ServerAliveCountMax": max(2, round(sockets.limit() / _ALIVE_SECONDS)),
    }
    return ["-T", *(f"-o{name}={value}" for name, value in options.items())]


def _tpu_workers(name: str, place: Sequence[str]) -> list[str]:
    if not re.fullmatch(r"\w[\w-]*", name):
        raise ValueError(f"{name!r} is not the name of a TPU")
    argv = ["gcloud", *_TPU_VM, "describe", name, *place, "--format=json"]
    try:
        answer = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_GCLOUD_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ValueError(f"cannot run gcloud: {error}") from error
    try:
        described = json.loads(answer.stdout)
        # A worker has an endpoint in each of its networks.
        endpoints = described["networkEndpoints"][:: max(1, len(described.get("networkConfigs", ())))]
        addresses = [str(worker["ipAddress"]) for worker in endpoints]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        said = quote(answer.stderr) or "it lists no workers"
        raise ValueError(f"gcloud cannot describe {name}: {said}") from error
    if described.get("state", "READY") != "READY" or not addresses:
        raise ValueError(f"{name} is {described.get('state', 'without workers')}, not READY")
    return addresses
