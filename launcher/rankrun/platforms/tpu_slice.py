"""The TPU slice that this host belongs to, from GKE's variables or GCE's metadata server."""

import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass

Bounds = tuple[int, ...]

_METADATA_SECONDS = 2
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
        if names := environ.get("TPU_WORKER_HOSTNAMES"):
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
    try:
        with closing(http.client.HTTPConnection(server, timeout=_METADATA_SECONDS)) as connection:
            connection.request("GET", path, headers={"Metadata-Flavor": "Google"})
            response = connection.getresponse()
            if response.status != 200:
                raise ValueError(f"no {key}")
            return response.read(_MAX_BYTES).decode()
    except http.client.HTTPException as error:
        raise ValueError(error) from error
