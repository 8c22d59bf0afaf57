"""The host's limits on this process and its children: shared memory, locked memory, open files and CPUs."""

import math
import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rankrun_preflight.hardware.kernel import control_groups, number_in, numbered, text_of

# Containers allow a billion open files, and some programs loop over, or allocate for, every possible one.
OPEN_FILES_WANTED = 65536
_CAP_IPC_LOCK = 1 << 14


@dataclass(frozen=True)
class Limits:
    """The limits that can starve a job. None means unlimited or unknown."""

    cpus: int | None = None  # those that affinity and the cgroup quota leave
    host_cpus: int | None = None
    shm_bytes: int | None = None
    shm_free_bytes: int | None = None
    memlock_bytes: int | None = None
    open_files: int | None = None
    has_rdma: bool = False  # InfiniBand, RoCE or EFA


def raise_soft_limits() -> None:
    """Raises the locked-memory and open-file limits as far as the hard ones allow. Children inherit them."""
    for limit, wanted in ((resource.RLIMIT_MEMLOCK, math.inf), (resource.RLIMIT_NOFILE, OPEN_FILES_WANTED)):
        with suppress(OSError, ValueError):
            soft, hard = resource.getrlimit(limit)
            target = min(wanted, math.inf if hard == resource.RLIM_INFINITY else hard)
            if soft != resource.RLIM_INFINITY and soft < target:
                resource.setrlimit(limit, (hard if target == math.inf else int(target), hard))


def read_limits(root: Path = Path("/")) -> Limits:
    shm_bytes = shm_free_bytes = None
    with suppress(OSError):
        shm = os.statvfs(root / "dev/shm")
        if shm.f_blocks:  # a tmpfs without a limit reports none
            shm_bytes, shm_free_bytes = shm.f_blocks * shm.f_frsize, shm.f_bavail * shm.f_frsize
    return Limits(
        cpus=min(_cpu_limits(root), default=None),
        host_cpus=os.cpu_count(),
        shm_bytes=shm_bytes,
        shm_free_bytes=shm_free_bytes,
        memlock_bytes=None if _may_lock_all(root) else _soft_limit(resource.RLIMIT_MEMLOCK),
        open_files=_soft_limit(resource.RLIMIT_NOFILE),
        has_rdma=bool(numbered(root / "dev/infiniband", "uverbs")),
    )


def _soft_limit(limit: int) -> int | None:
    soft, _ = resource.getrlimit(limit)
    return None if soft == resource.RLIM_INFINITY else soft


def _may_lock_all(root: Path) -> bool:
    capabilities = re.search(r"^CapEff:\s+([0-9a-f]+)", text_of(root / "proc/self/status"), re.MULTILINE)
    return bool(capabilities and int(capabilities[1], 16) & _CAP_IPC_LOCK)


def _cpu_limits(root: Path) -> Iterator[int]:
    with suppress(OSError, AttributeError):
        yield len(os.sched_getaffinity(0))
    for group in control_groups(root, "cpu"):
        quota, period = number_in(group / "cpu.cfs_quota_us"), number_in(group / "cpu.cfs_period_us")
        if both := re.fullmatch(r"([0-9]+) ([0-9]+)", text_of(group / "cpu.max")):
            quota, period = int(both[1]), int(both[2])
        if quota and period:
            yield math.ceil(quota / period)
