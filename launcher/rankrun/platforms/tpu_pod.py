"""The workers of a TPU slice, or of several."""

from collections.abc import Mapping

from rankrun.platforms.membership import Membership, Told
from rankrun.platforms.tpu_slice import find_slice
from rankrun_preflight.devices.presence import accelerators_present

_ADVICE = (
    "start rankrun on every worker (gcloud's --worker=all), or once from elsewhere with --tpu and --zone. "
    "To use this worker alone, add --standalone."
)


def find(environ: Mapping[str, str], told: Told) -> Membership | None:
    has_variables = environ.keys() >= {"TPU_WORKER_HOSTNAMES", "TPU_WORKER_ID"}
    has_named_server = told.is_named and "GCE_METADATA_IP" in environ
    if not has_variables and not has_named_server and "tpu" not in accelerators_present():
        return None
    if environ.get("TPU_PROCESS_BOUNDS") == "1,1,1" and "MEGASCALE_NUM_SLICES" not in environ:
        return None  # the way to use one worker of a slice by itself
    found = find_slice(environ)
    if found is None or not found.spans_hosts:
        return None
    advice = _ADVICE
    if found.slices > 1:
        advice += f" MEGASCALE_NUM_SLICES is {found.slices}; unset it if it is left from another job."
    return Membership(
        nnodes=len(found.hosts) * found.slices,
        node_rank=found.slice_id * len(found.hosts) + found.worker,
        host=found.first_host,
        names=found.hosts if found.slice_id == 0 else (),
        advice=advice,
    )
