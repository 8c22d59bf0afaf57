"""Detects a job's runtime from its script and the host's devices, and how far a probe's failure applies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rankrun.runtimes import NO_FRAMEWORK, RUNTIMES
from rankrun.runtimes.jax import JAX_LIBRARIES, MAXTEXT_LIBRARIES, imports_jax
from rankrun_preflight.hardware import Inventory
from rankrun_preflight.script import NCCL_WORLD, ScriptFacts, is_proven

# These initialise torch.distributed by themselves when they find a rank's environment variables.
_TORCH_TRAINERS = frozenset(
    "accelerate axolotl composer deepspeed fairseq lightning llamafactory megatron mmengine nemo "
    "optimum pytorch_lightning torchtitan torchtune transformers trl".split()
)
_NEURON_LIBRARIES = frozenset({"torch_neuronx", "neuronx_distributed", "neuronx_distributed_training"})
_XLA_LIBRARIES = _NEURON_LIBRARIES | {"torch_xla"}
ACCELERATOR_LIBRARIES = JAX_LIBRARIES | _XLA_LIBRARIES
# The trait of a job whose arguments or environment select gloo.
_GLOO_SELECTED = "told-to-use-gloo"


def apply_user_overrides(
    script: ScriptFacts, arguments: Sequence[str], environ: Mapping[str, str]
) -> ScriptFacts:
    """Adjusts the script's traits to its arguments and environment, which outrank its source."""
    traits = script.traits
    if "gloo" in " ".join(arguments) or environ.get("NXD_CPU_MODE", "0") != "0":  # as in `--backend gloo`
        traits = (*(trait for trait in traits if trait != "nccl"), "gloo", _GLOO_SELECTED)
    if MAXTEXT_LIBRARIES.intersection(script.imports):
        traits += ("maxtext",)
    return replace(script, traits=traits)


def detect(script: ScriptFacts, has_script: bool, inventory: Inventory, environ: Mapping[str, str]) -> str:
    """Returns the name of the job's runtime. The first rule that applies decides."""
    device = environ.get("PJRT_DEVICE", "").lower() or inventory.kind
    has_xla_device = device in ("tpu", "neuron")
    xla_runtime = "neuron" if device == "neuron" else "xla"
    if not has_script:
        return _installed_runtime(script, has_xla_device, xla_runtime)
    for name, runtime in RUNTIMES.items():
        if runtime.recognises(script):
            return name
    if _bypasses_torch_xla(script):
        return "torch"
    if _runs_on_torch_xla(script, has_xla_device):
        return xla_runtime
    if imports_jax(script) and "torch-distributed" not in script.traits and not _uses_trainer(script):
        return "jax"
    if "torch" in script.imports or _TORCH_TRAINERS.intersection(script.imports):
        return "torch"
    return NO_FRAMEWORK


def _installed_runtime(script: ScriptFacts, has_xla_device: bool, xla_runtime: str) -> str:
    """Without a script: the installed framework that best suits the host's devices."""
    if has_xla_device and "torch-xla" in script.versions:
        return xla_runtime
    preferred = ("jax", "torch") if has_xla_device else ("torch", "jax")
    return next((name for name in preferred if name in script.versions), NO_FRAMEWORK)


def _bypasses_torch_xla(script: ScriptFacts) -> bool:
    """Whether a script that imports torch-xla or a Neuron library runs on plain torch all the same."""
    imports, traits = script.imports, script.traits
    if _XLA_LIBRARIES.isdisjoint(imports):
        return False
    if _GLOO_SELECTED in traits:
        return True
    if "torch-xla" not in script.versions and ("gloo" in traits or "nccl" in traits):
        return True  # the import must be optional, and the script has another backend
    return has_native_neuron(script) and "torch_xla" not in imports


def _runs_on_torch_xla(script: ScriptFacts, has_xla_device: bool) -> bool:
    imports_xla = not _XLA_LIBRARIES.isdisjoint(script.imports)
    is_installed = "torch-xla" in script.versions
    if has_xla_device:  # a trainer uses torch-xla there without the script importing it
        return imports_xla or (is_installed and _uses_trainer(script))
    # On another host, only if the script has no other backend to choose.
    return imports_xla and is_installed and {"gloo", "nccl", "cuda"}.isdisjoint(script.traits)


def _uses_trainer(script: ScriptFacts) -> bool:
    return "trainer" in script.traits and not _TORCH_TRAINERS.isdisjoint(script.imports)


def has_native_neuron(script: ScriptFacts) -> bool:
    """Whether torch-neuronx is installed as a native torch backend, which torch loads automatically."""
    return "torch-neuronx" in script.packages and "torch-xla" not in script.versions


def why_job_may_still_work(
    runtime: str, script: ScriptFacts, backend: str, fell_back: bool, has_peers: bool = True
) -> str:
    """A reason why the job might work although the probe failed. Empty if the job is sure to fail too.

    `backend` is the one that the probe used, and `fell_back` says that it found only the CPU.
    """
    traits = script.traits
    if reason := _changes_its_setup(traits, backend, fell_back):
        return reason
    if backend == "XLA" and "nccl" in traits:
        return "the script has another backend too"
    if RUNTIMES[runtime].uses_process_groups and fell_back:
        needs_nccl = is_proven(traits, NCCL_WORLD, has_peers)
        return "" if needs_nccl else "the script may be meant to run on the CPU too"
    on_gpu = backend == "nccl"
    if on_gpu and "gloo" in traits and not is_proven(traits, NCCL_WORLD, has_peers, on_gpu):
        return "the script may use gloo"
    if backend == "gloo" and "nccl" in traits and "gloo" not in traits:
        return "the script names only nccl"
    # With no source to read, either the user named the runtime or only the hosts are being checked.
    if not script.imports or is_proven(traits, RUNTIMES[runtime].trait, has_peers, on_gpu):
        return ""
    return "the script may not need one" if fell_back else "the script may use no collective"


def _changes_its_setup(traits: Sequence[str], backend: str, fell_back: bool) -> str:
    """How the script sets itself up differently from the probe. Empty if it does not."""
    if "sets-network" in traits:
        return "the script sets its own network variables"
    if "sets-variables" in traits:
        return "the script sets environment variables of its own"
    if "picks-device" in traits and (fell_back or backend != "gloo"):
        return "the script picks its own devices"
    return ""
