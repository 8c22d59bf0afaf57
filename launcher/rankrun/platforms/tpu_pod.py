"""Cloud TPU: the workers of one slice, or of several.

On a worker, `detect` finds the others. From anywhere else, `--tpu NAME` starts them all through gcloud.
"""

import json
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence

from rankrun.core.membership import DetectionHints, Membership
from rankrun.platforms.base import OptionError, RemoteHosts, StartRequest, Transport, launcher_argv
from rankrun.platforms.hostlist import Host
from rankrun.runtimes.tpu import WORKER_LIST_VARIABLES, find_slice
from rankrun_preflight.guard import quote
from rankrun_preflight.hardware import accelerators_present

_MISSING_WORKER_ADVICE = (
    "start rankrun on every worker (gcloud's --worker=all), or once from elsewhere with --tpu and --zone. "
    "To use this worker alone, set TPU_PROCESS_BOUNDS=1,1,1 and TPU_CHIPS_PER_PROCESS_BOUNDS={}."
)
_GCLOUD_SECONDS = 120
_TPU_VM = ("compute", "tpus", "tpu-vm")
# gcloud prints this and runs ssh again whenever ssh fails, up to ten times.
_GCLOUD_RETRY = "Retrying: SSH command error"


def detect(environ: Mapping[str, str], hints: DetectionHints) -> Membership | None:
    has_variables = "TPU_WORKER_ID" in environ and any(map(environ.get, WORKER_LIST_VARIABLES))
    has_named_server = hints.is_selected and "GCE_METADATA_IP" in environ
    if not has_variables and not has_named_server and "tpu" not in accelerators_present():
        return None
    found = find_slice(environ)
    if found is None or not found.spans_hosts:
        return None
    advice = _MISSING_WORKER_ADVICE.format(",".join(map(str, found.chip_bounds or (2, 2, 1))))
    if found.slices > 1:
        advice += f" MEGASCALE_NUM_SLICES is {found.slices}; unset it if it is left over from another job."
    return Membership(
        nnodes=len(found.hosts) * found.slices,
        node_rank=found.slice_id * len(found.hosts) + found.worker,
        host=found.first_host,
        names=found.hosts if found.slice_id == 0 else (),
        advice=advice,
    )


def allocate(request: StartRequest) -> RemoteHosts | None:
    from rankrun.platforms import ssh  # every launch imports this module, for `detect`

    if not request.tpu:
        return None
    request.require_fixed_size("a TPU slice needs all its workers")
    location = []
    if request.zone:
        location.append(f"--zone={request.zone}")
    if request.project:
        location.append(f"--project={request.project}")
    addresses = _worker_addresses(request.tpu, location)
    if request.nnodes not in (None, len(addresses)):
        raise OptionError("nnodes", f"{request.tpu} has {len(addresses)} workers, and a job needs them all")

    login = [*_TPU_VM, "ssh", request.tpu, *location]
    if request.tunnel_through_iap:  # only gcloud's alpha track has this option
        login = ["alpha", *login, "--tunnel-through-iap"]
    elif request.internal_ip:
        login.append("--internal-ip")
    ssh_flags = [f"--ssh-flag={option}" for option in ssh.ssh_options(_GCLOUD_SECONDS)]
    transports = []
    # Each worker gets its own gcloud, because under --worker=all they would compete for one standard input.
    for node in range(len(addresses)):
        command = shlex.join(launcher_argv(request.python, node))
        argv = ["gcloud", *login, f"--worker={node}", *ssh_flags, f"--command=exec {command}"]
        transports.append(Transport(argv, range(node, node + 1), retry_prefix=_GCLOUD_RETRY))
    return RemoteHosts("tpu-pod", [Host(address) for address in addresses], transports, shares_files=False)


def start_advice(output: str) -> str:
    from rankrun.platforms import ssh

    return ssh.start_advice(output)


def _worker_addresses(name: str, location: Sequence[str]) -> list[str]:
    """Asks gcloud for the TPU's workers, in order. Raises ValueError."""
    if not re.fullmatch(r"\w[\w-]*", name):
        raise ValueError(f"{name!r} is not the name of a TPU")
    argv = ["gcloud", *_TPU_VM, "describe", name, *location, "--format=json"]
    try:
        result = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_GCLOUD_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ValueError(f"cannot run gcloud: {error}") from error
    try:
        description = json.loads(result.stdout)
        # A worker has one endpoint in each of its networks.
        networks = max(1, len(description.get("networkConfigs", ())))
        addresses = [str(endpoint["ipAddress"]) for endpoint in description["networkEndpoints"][::networks]]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        reason = quote(result.stderr) or "it lists no workers"
        raise ValueError(f"gcloud cannot describe {name}: {reason}") from error
    if description.get("state", "READY") != "READY" or not addresses:
        raise ValueError(f"{name} is {description.get('state', 'without workers')}, not READY")
    return addresses
