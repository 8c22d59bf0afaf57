"""Divides a TPU slice among several processes on each host, in the variables that libtpu reads."""

from dataclasses import replace

from rankrun.runtimes.setting import NodeContext
from rankrun.runtimes.tpu_slice import Bounds, Slice
from rankrun_preflight.hardware.inventory import Inventory
from rankrun_preflight.hardware.tpu import OWNERS_PER_CHIP

_FIRST_PORT = 8476
_BOUNDS_BY_CHIPS: dict[int, Bounds] = {1: (1, 1, 1), 2: (1, 2, 1), 4: (2, 2, 1), 8: (2, 4, 1)}


def variables(setting: NodeContext, local_rank: int) -> dict[str, str]:
    """Nothing for one process on a host, or for a division that is not known to work."""
    tpu_slice, share = setting.tpu_slice, setting.share(local_rank)
    if setting.nproc == 1 or tpu_slice is None:
        return {}
    if len(tpu_slice.hosts) == 1:
        tpu_slice = replace(tpu_slice, hosts=("localhost",), worker=0, host_bounds=(1, 1, 1))
    on_host = _used_on_a_host(tpu_slice, len(share) * setting.nproc, setting.inventory)
    per_process = _bounds_of(len(share), setting.inventory)
    if not (per_process and on_host and tpu_slice.host_bounds):
        return {}
    axes = list(zip(tpu_slice.host_bounds, on_host, per_process, strict=True))
    if any(chips % own for _, chips, own in axes):
        return {}
    grid = (hosts * chips // own for hosts, chips, own in axes)
    mask = [chip.strip() for chip in setting.environ.get("TPU_VISIBLE_CHIPS", "").split(",") if chip.strip()]
    ports = range(_FIRST_PORT, _FIRST_PORT + setting.nproc)
    return {
        "TPU_CHIPS_PER_PROCESS_BOUNDS": ",".join(map(str, per_process)),
        "TPU_PROCESS_BOUNDS": ",".join(map(str, grid)),
        "TPU_VISIBLE_CHIPS": ",".join(mask[share.start : share.stop] or map(str, share)),
        "TPU_PROCESS_PORT": str(ports[local_rank]),
        "TPU_PROCESS_ADDRESSES": ",".join(f"{host}:{port}" for host in tpu_slice.hosts for port in ports),
        "CLOUD_TPU_TASK_ID": str(tpu_slice.worker * setting.nproc + local_rank),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # or libtpu's lock admits one process with four chips
    }


def rank_counts(setting: NodeContext) -> tuple[int, ...]:
    """The numbers of ranks that this host's TPU can be divided among. Empty where that is not ours to say."""
    inventory, is_xla = setting.inventory, setting.runtime == "xla"
    if (
        inventory.kind != "tpu"
        or setting.runtime not in ("jax", "xla")
        or "TPU_PROCESS_BOUNDS" in setting.environ
    ):
        return ()
    tpu_slice = setting.tpu_slice
    if tpu_slice is None or (len(tpu_slice.hosts) > 1 and not tpu_slice.host_bounds):
        return ()
    # torch-xla makes the finest division by itself, and on 7x it is the only one that it can read.
    finest = {inventory.count * OWNERS_PER_CHIP.get(inventory.family, 1)} if is_xla else set()
    ours = () if is_xla and inventory.family == "v7x" else range(2, inventory.count + 1)
    return tuple(sorted({1, *finest, *(n for n in ours if variables(replace(setting, nproc=n), 0))}))


def _bounds_of(chips: int, inventory: Inventory) -> Bounds | None:
    return (chips, 1, 1) if inventory.family == "v8i" and 0 < chips <= 4 else _BOUNDS_BY_CHIPS.get(chips)


def _used_on_a_host(tpu_slice: Slice, used: int, inventory: Inventory) -> Bounds | None:
    """Only a slice of one host can leave chips idle."""
    if used == inventory.count:
        return tpu_slice.chip_bounds or _bounds_of(used, inventory)
    return _bounds_of(used, inventory) if len(tpu_slice.hosts) == 1 else None
