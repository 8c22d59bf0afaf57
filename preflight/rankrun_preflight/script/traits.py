"""A script's traits: short names for what its source shows, such as "nccl" or "xla-spmd".

Most traits come from a text search. They only choose the probe and justify warnings. The others are proven by
certain_calls.py, and only those may be the reason for refusing a job.
"""

import fnmatch
import re
from collections.abc import Collection, Iterator, Sequence

from rankrun_preflight.ranksets import WORLD_SIZE_VARIABLE
from rankrun_preflight.script.certain_calls import Call, LauncherVariable, Situation, find_certain_facts
from rankrun_preflight.script.sources import Source

_XMP_SPAWN = rb"xmp\.spawn|xla_multiprocessing(\.| import )spawn"
_XLA_PER_CORE = (
    _XMP_SPAWN + rb"""|xla\.launch|torch_xla import .*launch|xla://|init_process_group\([^)]*["']xla["']"""
)
_NETWORK_VARIABLE = rb"(?:GLOO|NCCL|FI|UCX|MEGASCALE|LIBTPU)_\w+"
_DEVICE_VARIABLE = rb"\w*(?:JAX_PLATFORM\w+|PJRT_DEVICE|_VISIBLE_\w+|_NC_CONFIG|_CORE_SIZE|TPU_\w+_BOUNDS)"
_RANK_VARIABLE = rb"""["'](?:RANK|LOCAL_RANK|WORLD_SIZE)["']"""
_CHANGES = rb"""["']NAME["']\s*(?:\]\s*=[^=]|[,:])|(?:del [\w.]+\[|\.pop\(|unsetenv\()\s*["']NAME"""
# These are searched for in the code, after its comments, docstrings and sentences have been removed.
_CODE_PATTERNS = {
    "gloo": rb"""["'][^"'\n]{0,20}\bgloo\b""",
    "nccl": rb"""["'][^"'\n]{0,20}\bnccl\b""",
    "cuda": rb"cuda\b",
    "neuron-backend": rb"""["']neuron(:[^"']*)?["']|torch\.neuron\b""",
    "torch-distributed": rb"torch\.distributed|from torch import .*\bdistributed\b|init_process_group",
    "mp-spawn": rb"(mp|multiprocessing)\.spawn\(",
    "passes-rank": rb"init_process_group\([^)]*\brank\s*=",
    "tests-rank-variable": _RANK_VARIABLE + rb"\s*(?:not )?in [\w.]*environ",
    "reads-rank-variable": rb"(?:getenv\(|environ\.get\(|environ\[)\s*"
    + _RANK_VARIABLE
    + rb"(?!\s*\]\s*=[^=])",
    "sets-rank-variable": rb"environ\[\s*" + _RANK_VARIABLE + rb"\s*\]\s*=[^=]",
    "trainer": rb"Trainer\b|Accelerator\b",
    "jax-distributed": rb"jax\.distributed|from jax import .*\bdistributed\b",
    "maxtext": rb"JAX_COORDINATOR_IP",
    "node-rank": rb"NODE_RANK|NNODES",
    "xmp-spawn": _XMP_SPAWN,
    "xla-per-core": _XLA_PER_CORE + rb"|rankrun(\.| import )spawn",
    "xla-counts-processes": rb"nprocs ?= ?(?! |None)|debug_single_process ?= ?(?! |False)",
    "xla-distributed": _XLA_PER_CORE + rb"|xm\.(all_|optimizer_step|rendezvous)|neuronx_distributed",
    "xla-spmd": rb"use_spmd|XLA_USE_SPMD",
    "sets-network": _CHANGES.replace(b"NAME", _NETWORK_VARIABLE) + rb"|load_dotenv|environ\.update",
    "picks-device": _CHANGES.replace(b"NAME", _DEVICE_VARIABLE) + rb"""|["']jax_platform|set_device_type""",
    # It changes environment variables whose names the source does not show.
    "sets-variables": rb"""environ\[(?!\s*["']\w+["']\s*\]).*\]\s*=[^=]|del [\w.]*environ\[(?!["'])"""
    rb"""|(?:environ\.(?:setdefault|pop)|putenv)\((?!\s*["']\w+["']\s*[,)])"""
    rb"|environ\.(?:update|clear)|environ *\|=|load_dotenv",
    "loads-to-device": rb"\b(?:device_map|tp_plan)\s*=",
}
# These can only make a check more lenient, so a mention anywhere is enough.
_TEXT_PATTERNS = {
    "serves": rb"\bvllm\b|\bsglang\b|\.generate\(",
    "saves-memory": rb"(?i:fsdp|fully_shard|deepspeed|zeroredundancy|\bpeft\b|bitsandbytes)",
}
_COMMENT_OR_STRING = re.compile(
    rb"""#[^\n]*|\"\"\"(?:\\.|[^\\])*?\"\"\"|\'\'\'(?:\\.|[^\\])*?\'\'\'"""
    rb"""|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""",
    re.DOTALL,
)
_PROSE = re.compile(rb"""^#|^\"\"\"|^\'\'\'|\w \w""")

# The facts that a call can prove. That the script initialises a runtime's process group is a fact too, which
# is named like the pattern above: "torch-distributed", "jax-distributed" or "xla-distributed".
NCCL_WORLD, NEURON_WORLD = "nccl-world", "neuron-world"  # the backend of the default process group
WHOLE_WORLD = "whole-world"  # the default process group has all of the job's ranks
COMMUNICATOR = "communicator"  # that group creates a communicator; under NCCL, its ranks cannot share a GPU
OWN_GPU = "own-gpu"  # each rank selects the GPU whose index is its rank or local rank
OPENS_DEVICE = "opens-device"  # JAX or torch-xla starts its backend
_TRAINERS = (
    "transformers.*Trainer trl.*Trainer accelerate.Accelerator *lightning*.Trainer lightning*.Fabric "
    "composer.*Trainer optimum.*Trainer deepspeed.initialize deepspeed.init_distributed"
)
_XLA_DISTRIBUTED_CALLS = (
    "torch_xla.launch torch_xla.*.xla_multiprocessing.spawn torch_xla.*.rendezvous torch_xla.*.all_reduce "
    "neuronx_distributed.*.initialize_model_parallel"
)
_DEVICE_USES = (
    "torch_xla.device torch_xla.*.xla_device torch_xla.runtime.*_ordinal torch_xla.runtime.world_size "
    "jax.distributed.initialize jax.*devices jax.*device_count jax.process_index jax.process_count "
    "jax.default_backend jax.device_put jax.make_mesh jax.*.create_device_mesh jax.random.key "
    "jax.random.PRNGKey jax.numpy.array jax.numpy.arange jax.numpy.ones jax.numpy.zeros"
)
_PROOFS = {
    "torch-distributed": f"{_TRAINERS} torch.distributed.*init_device_mesh",
    "jax-distributed": "jax.distributed.initialize",
    "xla-distributed": f"{_TRAINERS} {_XLA_DISTRIBUTED_CALLS}",
    OPENS_DEVICE: f"{_TRAINERS} {_XLA_DISTRIBUTED_CALLS} {_DEVICE_USES}",
}
_PROVERS = {
    fact: re.compile("|".join(map(fnmatch.translate, names.split()))) for fact, names in _PROOFS.items()
}
# These use the default process group's communicator, unless they get a group at this position or by name.
_COMMUNICATORS = {
    "barrier": 0,
    "all_reduce": 2,
    "all_gather": 2,
    "all_gather_object": 2,
    "broadcast": 2,
    "broadcast_object_list": 2,
    "DistributedDataParallel": 5,
    "FullyShardedDataParallel": 1,
}
_SITUATIONS = [Situation(peers, gpu) for peers in (False, True) for gpu in (False, True)]


def find_traits(texts: Sequence[bytes]) -> tuple[str, ...]:
    """The traits that a text search finds in these sources."""
    codes = [_COMMENT_OR_STRING.sub(_unless_prose, text) for text in texts]
    return tuple(
        name
        for table, searched in ((_CODE_PATTERNS, codes), (_TEXT_PATTERNS, texts))
        for name, pattern in table.items()
        if any(re.search(pattern, text) for text in searched)
    )


def find_certain_traits(sources: Sequence[Source]) -> tuple[str, ...]:
    """The proven traits, each of which names a fact and the situation in which it holds."""
    found = find_certain_facts(sources, _SITUATIONS, _proved_by)
    return tuple(sorted(_trait(fact, situation) for situation, facts in found.items() for fact in facts))


def is_proven(traits: Collection[str], fact: str, has_peers: bool, has_gpu: bool = False) -> bool:
    """Whether the fact is proven, given that the job is known to have several ranks, or a working GPU."""
    return _trait(fact, Situation(has_peers, has_gpu)) in traits


def _trait(fact: str, situation: Situation) -> str:
    peers = "-with-peers" if situation.has_peers else ""
    gpu = "-on-gpu" if situation.has_gpu else ""
    return f"surely-{fact}{peers}{gpu}"


def _unless_prose(found: re.Match[bytes]) -> bytes:
    return b"" if _PROSE.search(found[0]) else found[0]


def _proved_by(call: Call) -> Iterator[str]:
    yield from (fact for fact, names in _PROVERS.items() if names.match(call.name))
    if not call.name.startswith("torch."):
        return
    function = call.name.rpartition(".")[2]
    if function == "init_process_group":
        yield from _proved_by_init_process_group(call)
    elif function in _COMMUNICATORS and call.name.startswith(("torch.distributed.", "torch.nn.")):
        groups = (
            call.argument(_COMMUNICATORS[function], n) for n in ("group", "process_group", "device_mesh")
        )
        if all(group is None for group in groups):
            yield COMMUNICATOR
    elif call.name == "torch.cuda.set_device" and isinstance(call.argument(0, "device"), LauncherVariable):
        yield OWN_GPU


def _proved_by_init_process_group(call: Call) -> Iterator[str]:
    backend = call.argument(0, "backend")
    if backend == "nccl":
        yield NCCL_WORLD
    size = call.argument(3, "world_size")
    if backend in ("fake", "mpi") or size == 1:  # the reachability probe does not apply to these
        return
    if size in (None, -1) or (isinstance(size, LauncherVariable) and size.name == WORLD_SIZE_VARIABLE):
        yield WHOLE_WORLD
    yield "torch-distributed"
    if backend == "xla":
        yield from ("xla-distributed", OPENS_DEVICE)
    if backend == "neuron":
        yield NEURON_WORLD
    if call.named.get("device_id") is not None:
        yield COMMUNICATOR
