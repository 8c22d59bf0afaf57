"""Divides a TPU slice among several processes on each host, in the variables that libtpu reads."""

from rankrun.platforms.tpu_slice import Bounds
from rankrun.runtimes.setting import Setting

_FIRST_PORT = 8476
_BOUNDS_BY_CHIPS: dict[int, Bounds] = {1: (1, 1, 1), 2: (1, 2, 1), 4: (2, 2, 1), 8: (2, 4, 1)}


def variables(setting: Setting, local_rank: int) -> dict[str, str]:
    """Nothing for one process on a host, or for a division that is not known to work."""
    tpu_slice, share = setting.tpu_slice, setting.share(local_rank)
    if setting.nproc == 1 or tpu_slice is None or len(share) not in _BOUNDS_BY_CHIPS:
        return {}
    per_process, used = _BOUNDS_BY_CHIPS[len(share)], len(share) * setting.nproc
    hosts, worker, host_bounds = tpu_slice.hosts, tpu_slice.worker, tpu_slice.host_bounds
    if len(hosts) == 1:
        hosts, worker, host_bounds = ("localhost",), 0, (1, 1, 1)
    elif used != setting.inventory.count:
        return {}
    on_host = (tpu_slice.chip_bounds if used == setting.inventory.count else None) or _BOUNDS_BY_CHIPS.get(
        used
    )
    if (
        not on_host
        or not host_bounds
        or any(all_ % own for all_, own in zip(on_host, per_process, strict=True))
    ):
        return {}
    grid = (host * chips // own for host, chips, own in zip(host_bounds, on_host, per_process, strict=True))
    mask = [chip.strip() for chip in setting.environ.get("TPU_VISIBLE_CHIPS", "").split(",") if chip.strip()]
    ports = range(_FIRST_PORT, _FIRST_PORT + setting.nproc)
    return {
        "TPU_CHIPS_PER_PROCESS_BOUNDS": ",".join(map(str, per_process)),
        "TPU_PROCESS_BOUNDS": ",".join(map(str, grid)),
        "TPU_VISIBLE_CHIPS": ",".join(mask[share.start : share.stop] or map(str, share)),
        "TPU_PROCESS_PORT": str(ports[local_rank]),
        "TPU_PROCESS_ADDRESSES": ",".join(f"{host}:{port}" for host in hosts for port in ports),
        "CLOUD_TPU_TASK_ID": str(worker * setting.nproc + local_rank),
    }
