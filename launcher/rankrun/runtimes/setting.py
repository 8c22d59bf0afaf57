"""What a runtime has to go on: this node's facts, and one rank's seat in the job."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rankrun.runtimes.tpu_slice import Slice
from rankrun_preflight.hardware.inventory import Inventory

_JAX_MASKS = ("JAX_LOCAL_DEVICE_IDS", "JAX_CUDA_VISIBLE_DEVICES", "JAX_ROCM_VISIBLE_DEVICES")


@dataclass(frozen=True)
class NodeContext:
    """`traits` are the signs found in the script; `environ` is what the ranks inherit.

    `cures` are variables that preflight has found this node's ranks to need. `nproc` `is_default` unless
    the user chose it.
    """

    runtime: str
    nproc: int = 1
    nnodes: int = 1
    traits: tuple[str, ...] = ()
    environ: Mapping[str, str] = field(default_factory=dict)
    inventory: Inventory = field(default_factory=Inventory)
    tpu_slice: Slice | None = None
    cures: Mapping[str, str] = field(default_factory=dict)
    is_default: bool = True

    @property
    def drives_many(self) -> bool:
        """Whether a rank takes an equal share of the host's devices, instead of one."""
        if self.runtime in ("xla", "neuron"):
            may_spawn = "xmp-spawn" in self.traits or (
                "xla-counts-processes" in self.traits and self.is_default
            )
            spawns_itself = self.nproc == 1 and self.inventory.kind == "tpu" and may_spawn
            return spawns_itself or "xla-spmd" in self.traits or self.environ.get("XLA_USE_SPMD") == "1"
        return self.runtime == "jax"

    @property
    def wants_cpu(self) -> bool:
        """Whether the job is meant to run on the CPU, whatever else the host has."""
        if self.runtime == "jax":
            chosen = self.environ.get("JAX_PLATFORMS") or self.environ.get("JAX_PLATFORM_NAME", "")
            return chosen.lower().startswith(("cpu", "proxy"))  # Pathways drives other hosts' devices
        if self.runtime in ("xla", "neuron"):
            return self.environ.get("PJRT_DEVICE") == "CPU"
        return "gloo" in self.traits and not {"nccl", "cuda"}.intersection(self.traits)

    @property
    def wants_accelerator(self) -> bool:
        """Whether this host has one that the runtime can drive, and the job is meant to."""
        kind = self.inventory.kind
        if self.wants_cpu or kind == "cpu":
            return False
        if self.runtime in ("xla", "neuron"):
            return kind in ("tpu", "neuron")
        return self.runtime == "jax" or (
            self.runtime == "torch" and self.inventory.has_gpus and "nccl" in self.traits
        )

    def planned_devices(self, local_rank: int) -> int:
        """How many accelerators a rank surely ought to find, or 0."""
        chooses = not {"picks-device", "sets-variables"}.isdisjoint(self.traits)
        chooses = chooses or any(map(self.environ.get, _JAX_MASKS))
        is_known = self.wants_accelerator and self.inventory.exact and not chooses
        return len(self.share(local_rank)) if is_known else 0

    def share(self, local_rank: int) -> range:
        """The positions, among the visible devices, of those that a rank gets. Empty if there are too few."""
        each = self.inventory.count // self.nproc
        each = each if self.drives_many else min(each, 1)
        return range(local_rank * each, (local_rank + 1) * each)


@dataclass(frozen=True)
class RankPosition:
    """All hosts reach node 0 at `host`, where `port` is free for rank 0 to listen on."""

    rank: int
    local_rank: int
    world_size: int
    host: str
    port: int

    @property
    def address(self) -> str:
        return f"{self.bracketed_host}:{self.port}"

    @property
    def bracketed_host(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host
