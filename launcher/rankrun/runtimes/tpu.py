"""TPU slices: finding the one that this host belongs to, and dividing its chips among ranks for libtpu."""

import functools
import re
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rankrun.runtimes.base import NodeContext
from rankrun_preflight.guard import debug
from rankrun_preflight.hardware import Inventory

# The size of a grid of hosts or chips, along each of its three axes.
Bounds = tuple[int, ...]
WORKER_LIST_VARIABLES = ("TPU_PROCESS_ADDRESSES_PATH", "TPU_PROCESS_ADDRESSES", "TPU_WORKER_HOSTNAMES")

# The timeout of each try. JAX makes six too, and a worker that gave up sooner would leave the others waiting.
_METADATA_SECONDS = (2, 2, 2, 4, 4, 8)
_RETRY_SECONDS = 0.5
_ENDPOINTS = "worker-network-endpoints"
_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Slice:
    """A TPU slice, as one of its workers sees it."""

    hosts: tuple[str, ...] = ("localhost",)  # in worker order
    worker: int = 0
    host_bounds: Bounds | None = None  # the grid of hosts
    chip_bounds: Bounds | None = None  # the grid of one host's chips
    slices: int = 1  # more than one in a multislice job
    slice_id: int = 0
    coordinator: str = ""

    @property
    def first_host(self) -> str | None:
        """Worker 0 of slice 0."""
        if self.slices > 1 and self.coordinator:
            return self.coordinator.partition(":")[0]
        return self.hosts[0] if self.slice_id == 0 else None

    @property
    def spans_hosts(self) -> bool:
        return len(self.hosts) * self.slices > 1


def find_slice(environ: Mapping[str, str]) -> Slice | None:
    """This host's slice, from GKE's environment variables or GCE's metadata server. None if it is unknown.

    Call it only on a host with a TPU, since it may contact the metadata server.
    """
    if _is_confined(environ):
        return Slice(chip_bounds=_bounds(environ, "CHIPS_PER_PROCESS_BOUNDS", "CHIPS_PER_HOST_BOUNDS"))
    try:
        if names := _listed_workers(environ):
            return _slice(names, environ.get("TPU_WORKER_ID", "0"), environ)
        if environ.get("TPU_SKIP_MDS_QUERY"):
            return Slice()
        if (metadata := _slice_metadata(environ.get("GCE_METADATA_IP", "metadata.google.internal"))) is None:
            return None
        multislice = {name: value for name, value in environ.items() if name.startswith("MEGASCALE_")}
        return _slice(metadata[_ENDPOINTS], metadata["WORKER_ID"], {**metadata, **multislice})
    except ValueError as error:
        debug(f"the description of the TPU slice is malformed: {error}")
        return None


def _is_confined(environ: Mapping[str, str]) -> bool:
    """Whether libtpu is told to use this worker alone. Ray tells it so with TPU_HOST_BOUNDS."""
    bounds = (environ.get(name, "").replace(" ", "") for name in ("TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS"))
    return "1,1,1" in bounds and "MEGASCALE_NUM_SLICES" not in environ


def _listed_workers(environ: Mapping[str, str]) -> str:
    """The workers that the environment lists, from the variables in JAX's order of preference.

    A list of addresses with several processes on one host is skipped, as it does not number the workers.
    """
    addresses = environ.get("TPU_PROCESS_ADDRESSES", "")
    if path := environ.get("TPU_PROCESS_ADDRESSES_PATH"):
        with suppress(OSError):  # the other variables may still list them
            addresses = Path(path).read_text(encoding="utf-8-sig").strip()
    hosts = [re.sub(r":[0-9]+$", "", entry.strip()) for entry in addresses.split(",")]
    if addresses and len(set(hosts)) == len(hosts) and "TPU_WORKER_ID" in environ:
        return ",".join(hosts)
    return environ.get("TPU_WORKER_HOSTNAMES", "")


def _slice(workers: str, worker: str, described: Mapping[str, str]) -> Slice:
    # A worker is a host name, or name:id:address. By default a process is a whole host.
    return Slice(
        hosts=tuple(entry.strip().rpartition(":")[2] for entry in workers.split(",")),
        worker=int(worker),
        host_bounds=_bounds(described, "HOST_BOUNDS", "PROCESS_BOUNDS"),
        chip_bounds=_bounds(described, "CHIPS_PER_HOST_BOUNDS", "CHIPS_PER_PROCESS_BOUNDS"),
        slices=int(described.get("MEGASCALE_NUM_SLICES") or 1),
        slice_id=int(described.get("MEGASCALE_SLICE_ID") or 0),
        coordinator=described.get("MEGASCALE_COORDINATOR_ADDRESS", ""),
    )


def _bounds(described: Mapping[str, str], *names: str) -> Bounds | None:
    texts = (described.get(prefix + name, "").replace(" ", "") for name in names for prefix in ("TPU_", ""))
    text = next((text for text in texts if re.fullmatch(r"([1-9]\d{0,3},){2}[1-9]\d{0,3}", text)), None)
    return tuple(map(int, text.split(","))) if text else None


@functools.cache
def _slice_metadata(server: str) -> Mapping[str, str] | None:
    """The slice's description from GCE's metadata server, or None if the server does not give it.

    Planning, the size warning and the node's checks all ask. The cache gives them one answer, and makes a
    launch wait only once for a server that does not respond.
    """
    try:
        described = dict(re.findall(r"^(\w+): *'?([^'\n]*)", _attribute(server, "tpu-env"), re.MULTILINE))
        described[_ENDPOINTS] = _attribute(server, _ENDPOINTS)
        described["WORKER_ID"] = described.get("WORKER_ID") or _attribute(server, "agent-worker-number")
    except (OSError, ValueError) as error:
        debug(f"the metadata server did not describe the TPU slice: {error!r}")
        return None
    return described


def _attribute(server: str, key: str) -> str:
    import http.client  # unlike urllib, it takes no proxy from the environment

    path = f"/computeMetadata/v1/instance/attributes/{key}"
    for seconds in _METADATA_SECONDS:
        try:
            with closing(http.client.HTTPConnection(server, timeout=seconds)) as connection:
                connection.request("GET", path, headers={"Metadata-Flavor": "Google"})
                response = connection.getresponse()
                if response.status == 200:
                    return response.read(_MAX_BYTES).decode()
                if response.status == 404:
                    break
        except (TimeoutError, ConnectionResetError, http.client.HTTPException) as error:
            debug(f"the request for {key} to the metadata server failed: {error!r}")
        time.sleep(_RETRY_SECONDS)
    raise ValueError(f"no {key}")


# Dividing a slice's chips among ranks, in the environment variables that libtpu reads.

LIBTPU_PACKAGES = r"libtpu(-nightly)?"
_FIRST_PORT = 8476
_BOUNDS_BY_CHIPS: dict[int, Bounds] = {1: (1, 1, 1), 2: (1, 2, 1), 4: (2, 2, 1), 8: (2, 4, 1)}


def topology_variables(context: NodeContext, local_rank: int) -> dict[str, str]:
    """The environment variables that tell libtpu which chips are this rank's, and where its peers are.

    There are none for a single rank on a host, or for a division that is not known to work.
    """
    tpu_slice, share = context.tpu_slice, context.share(local_rank)
    if context.nproc == 1 or tpu_slice is None:
        return {}
    if len(tpu_slice.hosts) == 1:
        tpu_slice = replace(tpu_slice, hosts=("localhost",), worker=0, host_bounds=(1, 1, 1))
    on_host = _used_bounds(tpu_slice, len(share) * context.nproc, context.inventory)
    per_process = _bounds_of(len(share), context.inventory)
    if not (per_process and on_host and tpu_slice.host_bounds):
        return {}
    axes = list(zip(tpu_slice.host_bounds, on_host, per_process, strict=True))
    if any(chips % own for _, chips, own in axes):
        return {}
    grid = (hosts * chips // own for hosts, chips, own in axes)
    mask = [chip.strip() for chip in context.environ.get("TPU_VISIBLE_CHIPS", "").split(",") if chip.strip()]
    ports = range(_FIRST_PORT, _FIRST_PORT + context.nproc)
    return {
        "TPU_CHIPS_PER_PROCESS_BOUNDS": ",".join(map(str, per_process)),
        "TPU_PROCESS_BOUNDS": ",".join(map(str, grid)),
        "TPU_VISIBLE_CHIPS": ",".join(mask[share.start : share.stop] or map(str, share)),
        "TPU_PROCESS_PORT": str(ports[local_rank]),
        "TPU_PROCESS_ADDRESSES": ",".join(f"{host}:{port}" for host in tpu_slice.hosts for port in ports),
        "CLOUD_TPU_TASK_ID": str(tpu_slice.worker * context.nproc + local_rank),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # otherwise libtpu's lock admits only one process with four chips
    }


def rank_counts(context: NodeContext) -> tuple[int, ...]:
    """The numbers of ranks among which this host's TPU can be divided. Empty if rankrun cannot tell."""
    if context.inventory.kind != "tpu" or "TPU_PROCESS_BOUNDS" in context.environ:
        return ()
    tpu_slice = context.tpu_slice
    if tpu_slice is None or (len(tpu_slice.hosts) > 1 and not tpu_slice.host_bounds):
        return ()
    return context.framework.tpu_rank_counts(context)


def divisions(context: NodeContext) -> tuple[int, ...]:
    """The numbers of ranks above one for which `topology_variables` has a division."""
    counts = range(2, context.inventory.count + 1)
    return tuple(nproc for nproc in counts if topology_variables(replace(context, nproc=nproc), 0))


def _bounds_of(chips: int, inventory: Inventory) -> Bounds | None:
    """The grid that this many chips of one host form."""
    if inventory.family == "v8i" and 0 < chips <= 4:
        return (chips, 1, 1)
    return _BOUNDS_BY_CHIPS.get(chips)


def _used_bounds(tpu_slice: Slice, used: int, inventory: Inventory) -> Bounds | None:
    """The grid of the chips that the ranks use on each host. Only a single-host slice can leave some idle."""
    if used == inventory.count:
        return tpu_slice.chip_bounds or _bounds_of(used, inventory)
    return _bounds_of(used, inventory) if len(tpu_slice.hosts) == 1 else None
