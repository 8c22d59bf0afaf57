"""The TPU slice that this host belongs to, from GKE's variables or GCE's metadata server."""

import re
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

Bounds = tuple[int, ...]
WORKER_LISTS = ("TPU_PROCESS_ADDRESSES_PATH", "TPU_PROCESS_ADDRESSES", "TPU_WORKER_HOSTNAMES")

# One for each try. JAX makes six too, and a worker that gives up sooner would leave the others waiting.
_METADATA_SECONDS = (2, 2, 2, 4, 4, 8)
_RETRY_SECONDS = 0.5
# A launch asks several times, and waits for a server that does not answer only once.
_failed_servers: set[str] = set()
_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Slice:
    """`hosts` is in worker order. The bounds are the grid of hosts, and that of one host's chips."""

    hosts: tuple[str, ...] = ("localhost",)
    worker: int = 0
    host_bounds: Bounds | None = None
    chip_bounds: Bounds | None = None
    slices: int = 1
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
    """None if it cannot be told. Call it only on a host with a TPU, since it may ask the metadata server."""
    try:
        if is_confined(environ):
            return Slice(chip_bounds=_bounds(environ, "CHIPS_PER_PROCESS_BOUNDS", "CHIPS_PER_HOST_BOUNDS"))
        if names := _listed_workers(environ):
            return _slice(names, environ.get("TPU_WORKER_ID", "0"), environ)
        if environ.get("TPU_SKIP_MDS_QUERY"):
            return Slice()
        described = dict(re.findall(r"^(\w+): *'?([^'\n]*)", _metadata(environ, "tpu-env"), re.MULTILINE))
        described |= {name: value for name, value in environ.items() if name.startswith("MEGASCALE_")}
        workers = _metadata(environ, "worker-network-endpoints")
        return _slice(
            workers, described.get("WORKER_ID") or _metadata(environ, "agent-worker-number"), described
        )
    except (OSError, ValueError):
        return None


def is_confined(environ: Mapping[str, str]) -> bool:
    """Whether libtpu is told to use this worker by itself. Ray says so with the second variable."""
    bounds = (environ.get(name, "").replace(" ", "") for name in ("TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS"))
    return "1,1,1" in bounds and "MEGASCALE_NUM_SLICES" not in environ


def _listed_workers(environ: Mapping[str, str]) -> str:
    """In JAX's order of preference. A list with several processes on a host does not number the workers."""
    addresses = environ.get("TPU_PROCESS_ADDRESSES", "")
    if path := environ.get("TPU_PROCESS_ADDRESSES_PATH"):
        with suppress(OSError):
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


def _metadata(environ: Mapping[str, str], key: str) -> str:
    import http.client  # unlike urllib, it takes no proxy from the environment

    server = environ.get("GCE_METADATA_IP", "metadata.google.internal")
    path = f"/computeMetadata/v1/instance/attributes/{key}"
    for seconds in () if server in _failed_servers else _METADATA_SECONDS:
        with (
            suppress(TimeoutError, ConnectionResetError, http.client.HTTPException),
            closing(http.client.HTTPConnection(server, timeout=seconds)) as connection,
        ):
            connection.request("GET", path, headers={"Metadata-Flavor": "Google"})
            response = connection.getresponse()
            if response.status == 200:
                return response.read(_MAX_BYTES).decode()
            if response.status == 404:
                break
        time.sleep(_RETRY_SECONDS)
    else:
        _failed_servers.add(server)
    raise ValueError(f"no {key}")
