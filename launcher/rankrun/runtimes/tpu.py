"""Dividing a slice's chips among ranks, in the environment variables that libtpu reads."""

from dataclasses import replace

from rankrun.runtimes.setting import NodeContext
from rankrun.runtimes.tpu_slice import Bounds, Slice
from rankrun_preflight.hardware.inventory import Inventory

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
