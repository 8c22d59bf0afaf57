"""The workers of a TPU slice, or of several."""

from collections.abc import Mapping

from rankrun.core.membership import Membership, PlatformValue
from rankrun.runtimes.tpu_slice import WORKER_LISTS, find_slice
from rankrun_preflight.hardware.kernel import accelerators_present

_ADVICE = (
    "start rankrun on every worker (gcloud's --worker=all), or once from elsewhere with --tpu and --zone. "
    "To use this worker alone, set TPU_PROCESS_BOUNDS=1,1,1 and TPU_CHIPS_PER_PROCESS_BOUNDS={}."
)


def find(environ: Mapping[str, str], told: PlatformValue) -> Membership | None:
    has_variables = "TPU_WORKER_ID" in environ and any(map(environ.get, WORKER_LISTS))
    has_named_server = told.is_named and "GCE_METADATA_IP" in environ
    if not has_variables and not has_named_server and "tpu" not in accelerators_present():
        return None
    found = find_slice(environ)
    if found is None or not found.spans_hosts:
        return None
    advice = _ADVICE.format(",".join(map(str, found.chip_bounds or (2, 2, 1))))
    if found.slices > 1:
        advice += f" MEGASCALE_NUM_SLICES is {found.slices}; unset it if it is left from another job."
    return Membership(
        nnodes=len(found.hosts) * found.slices,
        node_rank=found.slice_id * len(found.hosts) + found.worker,
        host=found.first_host,
        names=found.hosts if found.slice_id == 0 else (),
        advice=advice,
    )
