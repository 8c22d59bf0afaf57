"""Starts launchers on a Ray cluster.

Ray has no command like srun, so this package provides one: `main` runs as the transport, in a process of its
own. That process and its actors are the only parts of rankrun that import ray.
"""

import json
import sys
from dataclasses import asdict

from rankrun.core.interpreter import argv_for
from rankrun.platforms.base import DEFAULT_JOIN_SECONDS, RemoteHosts, StartRequest, Transport
from rankrun.platforms.hostlist import Host
from rankrun.platforms.ray.placement import Request


def allocate(request: StartRequest) -> RemoteHosts:
    request.require_fixed_size("on Ray, rankrun reserves all nodes together; give one number")
    nnodes = request.nnodes or 1
    ray_request = Request(
        nnodes=nnodes,
        nproc=request.nproc,
        resources=request.ray_resources,
        runtime=request.runtime,
        join_timeout=request.join_timeout or DEFAULT_JOIN_SECONDS,
        shutdown_timeout=request.shutdown_timeout,
    )
    argv = argv_for(sys.executable, "rankrun.platforms.ray.main", json.dumps(asdict(ray_request)))
    is_submitted = "RAY_JOB_CONFIG_JSON_ENV_VAR" in request.environ
    return RemoteHosts(
        "ray",
        [Host("")] * nnodes,
        [Transport(argv, range(nnodes), shows_output=True)],
        shares_files=False,
        ships_directory=True,
        queues=True,
        # Under `ray job submit`, this holds the thread limit of Ray's own supervisor actor.
        withheld=("OMP_NUM_THREADS",) if is_submitted else (),
    )


def start_advice(output: str) -> str:
    return ""  # the transport explains its own failures
