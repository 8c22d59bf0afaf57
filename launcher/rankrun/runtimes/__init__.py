"""The frameworks that a job may run on, and how to tell which one a script uses.

Each has a module that follows `Framework`. Only the sidecar imports those; the launcher never does.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from rankrun_preflight.reachability.probe import Stage
from rankrun_preflight.symmetry.script import ScriptFacts


class Unprobeable(Exception):
    """The probe cannot run here, which says nothing about the job."""


class Framework(Protocol):
    def check_usable(self) -> None:
        """Raises `Unprobeable`. It must not open a device, since the sidecar forks afterwards."""

    def probe(self, traits: Collection[str], progress: Callable[[Stage, str], None]) -> bool:
        """Sums across all ranks, as the one that the environment describes. Returns whether it is right."""

    def serve_store(self, port: int) -> tuple[object, int]:
        """Returns the store, to be kept alive, and its port."""


@dataclass(frozen=True)
class Runtime:
    """`module` is None for a runtime that has no probe; `trait` is the sign that a script is distributed."""

    packages: tuple[str, ...]
    module: str | None
    trait: str = ""
    has_store: bool = True


RUNTIMES = {
    "torch": Runtime(("torch",), "rankrun.runtimes.torch", "torch-distributed"),
    "jax": Runtime(("jax", "jaxlib"), "rankrun.runtimes.jax", "jax-distributed", has_store=False),
    "xla": Runtime(("torch", "torch-xla"), None),
    "none": Runtime((), None),
}

# These start torch.distributed by themselves when they find a rank's variables.
_TORCH_TRAINERS = frozenset(
    "accelerate axolotl composer deepspeed fairseq lightning llamafactory megatron mmengine nemo "
    "pytorch_lightning torchtitan torchtune transformers trl".split()
)
_JAX_LIBRARIES = frozenset({"jax", "flax", "MaxText", "maxtext", "maxdiffusion"})
_XLA_LIBRARIES = frozenset({"torch_xla", "torch_neuronx", "neuronx_distributed"})


def detect(script: ScriptFacts, has_script: bool) -> str:
    if not has_script:
        return next((name for name in ("torch", "jax") if name in script.versions), "none")
    imports = set(script.imports)
    if imports & _XLA_LIBRARIES and "torch-xla" in script.versions:
        return "xla"
    # A JAX job often imports torch too, for its data loader.
    uses_jax = imports & _JAX_LIBRARIES and "jax" in script.versions
    if uses_jax and ("jax-distributed" in script.traits or "torch-distributed" not in script.traits):
        return "jax"
    return "torch" if "torch" in imports or imports & _TORCH_TRAINERS else "none"


def doubt(runtime: str, script: ScriptFacts, backend: str) -> str:
    """Why a job might work although the probe fails, or nothing if the probe speaks for it."""
    if "sets-network" in script.traits:
        return "the script sets its own network variables"
    if backend == "gloo" and "nccl" in script.traits and "gloo" not in script.traits:
        return "the script names only nccl"
    trains = "trainer" in script.traits and _TORCH_TRAINERS.intersection(script.imports)
    distributed = trains or RUNTIMES[runtime].trait in script.traits
    return "the script may use no collective" if script.imports and not distributed else ""
