"""What a JAX process needs. It reads no variable for its id or the count: see inside/jax_cluster.py."""

import json

from rankrun.runtimes import neuron, tpu
from rankrun.runtimes.setting import NodeContext, RankPosition
from rankrun_preflight.hardware.facts import CUDA_MASK, HIP_MASK, ROCR_MASK

_PROXIES = ("grpc_proxy", "https_proxy", "http_proxy")


def variables(setting: NodeContext, seat: RankPosition) -> dict[str, str]:
    if larger_world(setting):
        return {}
    address = _coordinator(setting, seat)
    host, _, port = address.rpartition(":")
    given = {
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_NUM_PROCESSES": str(seat.world_size),
        "JAX_PROCESS_ID": str(seat.rank),
        "JAX_COORDINATOR_IP": host,
        "JAX_COORDINATOR_PORT": port,
    }
    if "maxtext" in setting.traits and ":" not in setting.environ.get("JAX_COORDINATOR_ADDRESS", ":"):
        del given["JAX_COORDINATOR_ADDRESS"]  # on the CPU it looks that up as a host's name
    # MaxText passes these on as the count and the id of processes. Other scripts take them for nodes.
    if setting.nproc == 1 or "maxtext" in setting.traits or "node-rank" not in setting.traits:
        given |= {"NNODES": str(seat.world_size), "NODE_RANK": str(seat.rank)}
    if any(map(setting.environ.get, _PROXIES)):  # the connection to the coordinator would hang in a proxy
        exempt = setting.environ.get("no_grpc_proxy") or setting.environ.get("no_proxy")
        given["no_grpc_proxy"] = ",".join(filter(None, (exempt, host.strip("[]"))))
    if gpus := _gpus(setting, seat):
        return given | {"JAX_LOCAL_DEVICE_IDS": gpus}
    if setting.inventory.kind == "neuron":
        # The coordinator has the spare port.
        return given | neuron.variables_for_many_cores(setting, seat, neuron.ROOT_PORT)
    return given | tpu.variables(setting, seat.local_rank)


def hook_variables(setting: NodeContext, seat: RankPosition) -> dict[str, str]:
    """For every rank, since a wrapper may turn out to start JAX."""
    if larger_world(setting):
        return {}
    job = {
        "address": _coordinator(setting, seat),
        "spare": seat.address,
        "processes": seat.world_size,
        "id": seat.rank,
        "gpus": _gpus(setting, seat),
        "masks": {name: setting.environ.get(name) for name in (CUDA_MASK, HIP_MASK, ROCR_MASK)},
        "shares_its_host": setting.nproc > 1,
    }
    return {"RANKRUN_JAX": json.dumps(job)}


def larger_world(setting: NodeContext) -> str:
    """What makes a lone rank part of a job that JAX finds by itself, as under `srun rankrun job.py`."""
    environ = setting.environ
    if setting.nproc * setting.nnodes > 1:
        return ""
    if setting.inventory.kind == "tpu" and (setting.tpu_slice is None or setting.tpu_slice.spans_hosts):
        return "the TPU slice"
    signs = {
        "the SLURM step": "SLURM_STEP_NODELIST" in environ and environ.get("SLURM_NTASKS", "1") != "1",
        "the MPI job": environ.get("OMPI_COMM_WORLD_SIZE", "1") != "1",
        "the Kubernetes job": "JOB_COMPLETION_INDEX" in environ,
        "JAX_NUM_PROCESSES": environ.get("JAX_NUM_PROCESSES", "1") != "1" and "JAX_PROCESS_ID" in environ,
        "NNODES": environ.get("NNODES", "1") != "1" and "JAX_COORDINATOR_IP" in environ,
    }
    return next((name for name, present in signs.items() if present), "")


def _coordinator(setting: NodeContext, seat: RankPosition) -> str:
    chosen = setting.environ.get("JAX_COORDINATOR_ADDRESS", "")
    if ":" in chosen:
        return chosen
    host = setting.environ.get("JAX_COORDINATOR_IP") or chosen or seat.bracketed_host
    return f"{host}:{setting.environ.get('JAX_COORDINATOR_PORT') or seat.port}"


def _gpus(setting: NodeContext, seat: RankPosition) -> str:
    """An equal share. Left to itself, JAX takes one GPU under SLURM, and elsewhere all in every process."""
    inventory = setting.inventory
    if not inventory.has_gpus or "JAX_LOCAL_DEVICE_IDS" in setting.environ:
        return ""
    if not inventory.count:  # they cannot be counted
        return str(seat.local_rank) if setting.nproc > 1 else ""
    each = max(1, inventory.count // setting.nproc)
    return ",".join(str((seat.local_rank * each + n) % inventory.count) for n in range(each))
