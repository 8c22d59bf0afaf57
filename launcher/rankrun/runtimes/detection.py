"""Tells a job's runtime from its script and the host's devices, and how far a probe speaks for it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rankrun.runtimes import RUNTIMES
from rankrun_preflight.hardware.inventory import Inventory
from rankrun_preflight.script.facts import ScriptFacts
from rankrun_preflight.script.traits import NCCL_WORLD, surely

# These start torch.distributed by themselves when they find a rank's variables.
_TORCH_TRAINERS = frozenset(
    "accelerate axolotl composer deepspeed fairseq lightning llamafactory megatron mmengine nemo "
    "optimum pytorch_lightning torchtitan torchtune transformers trl".split()
)
_LIKE_MAXTEXT = frozenset({"MaxText", "maxtext", "maxdiffusion"})
_JAX_LIBRARIES = _LIKE_MAXTEXT | {"jax", "flax"}
_NEURON_LIBRARIES = frozenset({"torch_neuronx", "neuronx_distributed", "neuronx_distributed_training"})
_XLA_LIBRARIES = _NEURON_LIBRARIES | {"torch_xla"}
ACCELERATOR_LIBRARIES = _JAX_LIBRARIES | _XLA_LIBRARIES


def with_users_word(script: ScriptFacts, arguments: Sequence[str], environ: Mapping[str, str]) -> ScriptFacts:
    """What the job is told outranks what its source mentions."""
    traits = script.traits
    if "gloo" in " ".join(arguments) or environ.get("NXD_CPU_MODE", "0") != "0":  # as in `--backend gloo`
        traits = (*(trait for trait in traits if trait != "nccl"), "gloo", "told-to-use-gloo")
    if _LIKE_MAXTEXT.intersection(script.imports):
        traits += ("maxtext",)
    return replace(script, traits=traits)


def detect(script: ScriptFacts, has_script: bool, inventory: Inventory, environ: Mapping[str, str]) -> str:
    device = environ.get("PJRT_DEVICE", "").lower() or inventory.kind
    has_xla_device = device in ("tpu", "neuron")
    xla = "neuron" if device == "neuron" else "xla"
    if not has_script:
        if has_xla_device and "torch-xla" in script.versions:
            return xla
        preferred = ("jax", "torch") if has_xla_device else ("torch", "jax")
        return next((name for name in preferred if name in script.versions), "none")
    imports, traits = set(script.imports), set(script.traits)
    # A JAX job often imports torch for its data loader, and a torch-xla job JAX for its kernels.
    uses_jax = imports & _JAX_LIBRARIES and "jax" in script.versions
    if uses_jax and "jax-distributed" in traits and "xla-distributed" not in traits:
        return "jax"
    has_other_backend = "torch-xla" not in script.versions and traits & {"gloo", "nccl"}
    if imports & _XLA_LIBRARIES and ("told-to-use-gloo" in traits or has_other_backend):
        return "torch"
    if has_native_neuron(script) and imports & _NEURON_LIBRARIES and "torch_xla" not in imports:
        return "torch"
    if imports & _XLA_LIBRARIES and has_xla_device:
        return xla
    if "torch-xla" in script.versions:
        only_xla = not traits & {"gloo", "nccl", "cuda"}
        if (imports & _XLA_LIBRARIES and only_xla) or (has_xla_device and _trains(script)):
            return xla
    if uses_jax and "torch-distributed" not in traits and not _trains(script):
        return "jax"
    return "torch" if "torch" in imports or imports & _TORCH_TRAINERS else "none"


def has_native_neuron(script: ScriptFacts) -> bool:
    """Whether torch-neuronx is installed as torch's own backend, which torch loads without being asked."""
    return "torch-neuronx" in script.packages and "torch-xla" not in script.versions


def doubt(runtime: str, script: ScriptFacts, backend: str, fell_back: bool, has_peers: bool = True) -> str:
    """Why a job might work although the probe fails, or nothing if the probe speaks for it."""
    traits = script.traits
    if "sets-network" in traits:
        return "the script sets its own network variables"
    if "sets-variables" in traits:
        return "the script sets environment variables of its own"
    if "picks-device" in traits and (fell_back or backend != "gloo"):
        return "the script picks its own devices"
    if backend == "XLA" and "nccl" in traits:
        return "the script has another backend too"
    if runtime == "torch" and fell_back:
        return (
            "" if surely(traits, NCCL_WORLD, has_peers) else "the script may be meant to run on the CPU too"
        )
    on_gpu = backend == "nccl"
    if on_gpu and "gloo" in traits and not surely(traits, NCCL_WORLD, has_peers, on_gpu):
        return "the script may use gloo"
    if backend == "gloo" and "nccl" in traits and "gloo" not in traits:
        return "the script names only nccl"
    # With no source to read, the runtime was named by the user, or the question is about the hosts.
    if not script.imports or surely(traits, RUNTIMES[runtime].trait, has_peers, on_gpu):
        return ""
    return "the script may not need one" if fell_back else "the script may use no collective"


def _trains(script: ScriptFacts) -> bool:
    return "trainer" in script.traits and not _TORCH_TRAINERS.isdisjoint(script.imports)
