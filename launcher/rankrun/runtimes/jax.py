"""JAX, on any kind of device.

JAX reads no environment variable for a process's id or the number of processes. Inside a rank,
`inrank.compat.jax.cluster` gives those to `jax.distributed.initialize`, from `hook_variables`.
"""

import json
from collections.abc import Mapping

from rankrun.runtimes import neuron, tpu
from rankrun.runtimes.base import CollectiveLibrary, NodeContext, RankPosition, Runtime
from rankrun.runtimes.torch import NCCL_PACKAGES
from rankrun_preflight.hardware import CUDA_MASK, HIP_MASK, ROCR_MASK
from rankrun_preflight.script import ScriptFacts

MAXTEXT_LIBRARIES = frozenset({"MaxText", "maxtext", "maxdiffusion"})
JAX_LIBRARIES = MAXTEXT_LIBRARIES | {"jax", "flax"}
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")


class JaxRuntime(Runtime):
    packages = ("jax", "jaxlib")
    communication_packages = (
        rf"{NCCL_PACKAGES}|{tpu.LIBTPU_PACKAGES}|{neuron.NEURON_PACKAGES}|jax-(cuda|rocm)\d*-(plugin|pjrt)"
    )
    trait = "jax-distributed"
    probe = "rankrun.ranks.probes.jax"
    benchmark = "rankrun.ranks.benchmark.jax"
    probe_backend = "JAX"
    supports_gpus = True
    parses_xla_flags_as_given = True
    can_rehearse = True

    def recognises(self, script: ScriptFacts) -> bool:
        # A JAX job often imports torch for its data loader, and a torch-xla job imports JAX for its kernels.
        return imports_jax(script) and self.trait in script.traits and "xla-distributed" not in script.traits

    def variables(self, context: NodeContext, position: RankPosition) -> dict[str, str]:
        if find_enclosing_job(context):
            return {}
        variables = _cluster_variables(context, position)
        if gpus := _gpu_ids(context, position):
            return variables | {"JAX_LOCAL_DEVICE_IDS": gpus}
        if context.inventory.kind == "neuron":
            # `position.port` is taken by JAX's coordinator.
            return variables | neuron.multi_device_variables(context, position, neuron.ROOT_PORT)
        return variables | tpu.topology_variables(context, position.local_rank)

    def enclosing_job(self, context: NodeContext) -> str:
        return find_enclosing_job(context)

    def forces_cpu(self, environ: Mapping[str, str]) -> bool:
        platforms = environ.get("JAX_PLATFORMS") or environ.get("JAX_PLATFORM_NAME", "")
        return platforms.lower().startswith(("cpu", "proxy"))  # "proxy" is Pathways, with remote devices

    def wants_cpu(self, context: NodeContext) -> bool:
        return self.forces_cpu(context.environ)

    def why_not_cpu(self, context: NodeContext) -> str:
        variable = context.inventory.settings.jax_insists
        return f"{variable} rules out the CPU." if variable else ""

    def uses_accelerator(self, context: NodeContext) -> bool:
        return True

    def drives_many(self, context: NodeContext) -> bool:
        return True

    def tpu_rank_counts(self, context: NodeContext) -> tuple[int, ...]:
        return (1, *tpu.divisions(context))

    def takes_tpu_lock(self, context: NodeContext) -> bool:
        return context.nproc == 1  # ranks that each get a part of the host's chips do without it

    def collective_library(self, context: NodeContext) -> CollectiveLibrary:
        if context.wants_accelerator:
            return "nccl" if context.inventory.has_gpus else "unknown"
        if context.environ.get("JAX_PLATFORMS") and not context.wants_cpu:  # a backend that we do not know
            return "unknown"
        collectives = context.environ.get("JAX_CPU_COLLECTIVES_IMPLEMENTATION", "gloo")
        return "gloo" if collectives == "gloo" else "unknown"

    def connects_through_grpc(self, context: NodeContext) -> bool:
        return self.trait in context.traits or "maxtext" in context.traits

    def why_no_probe(self, context: NodeContext) -> str:
        if job := find_enclosing_job(context):
            return f"JAX finds its peers from {job}"
        if "proxy" in context.environ.get("JAX_PLATFORMS", ""):
            return "Pathways drives the devices"
        return ""


def imports_jax(script: ScriptFacts) -> bool:
    """Whether the script imports JAX or a library built on it, and JAX is installed."""
    return "jax" in script.versions and not JAX_LIBRARIES.isdisjoint(script.imports)


def hook_variables(context: NodeContext, position: RankPosition) -> dict[str, str]:
    """The input of the hook inside a rank. Ranks of every runtime get it, as a wrapper may start JAX."""
    if find_enclosing_job(context):
        return {}
    job = {
        "address": _coordinator_address(context, position),
        "spare": position.address,
        "processes": position.world_size,
        "id": position.rank,
        "gpus": _gpu_ids(context, position),
        "masks": {name: context.environ.get(name) for name in (CUDA_MASK, HIP_MASK, ROCR_MASK)},
        "shares_its_host": context.nproc > 1,
    }
    return {"RANKRUN_JAX": json.dumps(job)}


def find_enclosing_job(context: NodeContext) -> str:
    """Names the larger job that JAX would join by itself, if rankrun's job is a single rank inside one."""
    environ = context.environ
    if context.nproc * context.nnodes > 1:
        return ""
    if context.inventory.kind == "tpu" and (context.tpu_slice is None or context.tpu_slice.spans_hosts):
        return "the TPU slice"
    jobs = {
        "the SLURM step": "SLURM_STEP_NODELIST" in environ and environ.get("SLURM_NTASKS", "1") != "1",
        "the MPI job": environ.get("OMPI_COMM_WORLD_SIZE", "1") != "1",
        "the Kubernetes job": "JOB_COMPLETION_INDEX" in environ,
        "JAX_NUM_PROCESSES": environ.get("JAX_NUM_PROCESSES", "1") != "1" and "JAX_PROCESS_ID" in environ,
        "NNODES": environ.get("NNODES", "1") != "1" and "JAX_COORDINATOR_IP" in environ,
    }
    return next((name for name, is_present in jobs.items() if is_present), "")


def _cluster_variables(context: NodeContext, position: RankPosition) -> dict[str, str]:
    """The variables that scripts commonly pass to `jax.distributed.initialize`."""
    environ, is_maxtext = context.environ, "maxtext" in context.traits
    address = _coordinator_address(context, position)
    host, _, port = address.rpartition(":")
    variables = {
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_NUM_PROCESSES": str(position.world_size),
        "JAX_PROCESS_ID": str(position.rank),
        "JAX_COORDINATOR_IP": host,
        "JAX_COORDINATOR_PORT": port,
    }
    # On the CPU, MaxText resolves this variable as a host name, so one without a port must stay as it is.
    if is_maxtext and ":" not in environ.get("JAX_COORDINATOR_ADDRESS", ":"):
        del variables["JAX_COORDINATOR_ADDRESS"]
    # MaxText takes these for the number of processes and the process id. Other scripts take them for nodes.
    if context.nproc == 1 or is_maxtext or "node-rank" not in context.traits:
        variables |= {"NNODES": str(position.world_size), "NODE_RANK": str(position.rank)}
    if any(map(environ.get, _PROXY_VARIABLES)):  # the connection to the coordinator would hang in a proxy
        exempt = environ.get("no_grpc_proxy") or environ.get("no_proxy")
        variables["no_grpc_proxy"] = ",".join(filter(None, (exempt, host.strip("[]"))))
    return variables


def _coordinator_address(context: NodeContext, position: RankPosition) -> str:
    chosen = context.environ.get("JAX_COORDINATOR_ADDRESS", "")
    if ":" in chosen:
        return chosen
    host = context.environ.get("JAX_COORDINATOR_IP") or chosen or position.bracketed_host
    return f"{host}:{context.environ.get('JAX_COORDINATOR_PORT') or position.port}"


def _gpu_ids(context: NodeContext, position: RankPosition) -> str:
    """A rank's equal share of the GPUs. By itself, a JAX process takes one under SLURM, and all elsewhere."""
    inventory = context.inventory
    if not inventory.has_gpus or "JAX_LOCAL_DEVICE_IDS" in context.environ:
        return ""
    if not inventory.count:  # the GPUs could not be counted
        return str(position.local_rank) if context.nproc > 1 else ""
    each = max(1, inventory.count // context.nproc)
    return ",".join(str((position.local_rank * each + n) % inventory.count) for n in range(each))
