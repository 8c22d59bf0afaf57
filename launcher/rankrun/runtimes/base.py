"""The interface of a runtime, and the facts about a node and a rank on which its answers depend."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from rankrun_preflight.hardware import Inventory
from rankrun_preflight.script import ScriptFacts

if TYPE_CHECKING:
    from rankrun.runtimes.tpu import Slice

CollectiveLibrary = Literal["gloo", "nccl", "unknown"]

_JAX_DEVICE_MASKS = ("JAX_LOCAL_DEVICE_IDS", "JAX_CUDA_VISIBLE_DEVICES", "JAX_ROCM_VISIBLE_DEVICES")


@dataclass(frozen=True)
class NodeContext:
    """What is known about this node's part of the job before its ranks start."""

    runtime: str  # a key of RUNTIMES
    nproc: int = 1
    nnodes: int = 1
    traits: tuple[str, ...] = ()  # what was found in the script's source
    environ: Mapping[str, str] = field(default_factory=dict)  # what the ranks inherit
    inventory: Inventory = field(default_factory=Inventory)
    tpu_slice: "Slice | None" = None
    # Environment variables that preflight found the ranks to need.
    env_overrides: Mapping[str, str] = field(default_factory=dict)
    nproc_is_default: bool = True  # the user did not choose `nproc`

    @property
    def framework(self) -> "Runtime":
        from rankrun.runtimes import RUNTIMES  # the table imports this module

        return RUNTIMES[self.runtime]

    @property
    def wants_cpu(self) -> bool:
        """Whether the job is meant to run on the CPU, whatever devices the host has."""
        return self.framework.wants_cpu(self)

    @property
    def on_cpu(self) -> bool:
        """Whether the job will run on the CPU, by choice or because the host has no accelerator."""
        return self.wants_cpu or self.inventory.kind == "cpu"

    @property
    def wants_accelerator(self) -> bool:
        """Whether this host has an accelerator that the runtime can use, and the job is meant to use it."""
        return not self.on_cpu and self.framework.uses_accelerator(self)

    @property
    def drives_many(self) -> bool:
        """Whether each rank takes an equal share of the host's devices, and not just one."""
        return self.framework.drives_many(self)

    def planned_devices(self, local_rank: int) -> int:
        """The number of accelerators that a rank is certain to be meant to find, or 0 if that is unknown."""
        script_chooses = "picks-device" in self.traits or "sets-variables" in self.traits
        user_chooses = any(map(self.environ.get, _JAX_DEVICE_MASKS))
        if script_chooses or user_chooses or not (self.wants_accelerator and self.inventory.exact):
            return 0
        return len(self.share(local_rank))

    def share(self, local_rank: int) -> range:
        """The indexes, among the visible devices, of those that a rank gets. Empty if there are too few."""
        each = self.inventory.count // self.nproc
        if not self.drives_many:
            each = min(each, 1)
        return range(local_rank * each, (local_rank + 1) * each)


@dataclass(frozen=True)
class RankPosition:
    """One rank's position in the job."""

    rank: int
    local_rank: int
    world_size: int
    host: str  # an address of node 0 that all hosts reach
    port: int  # a free port there, for rank 0 to listen on

    @property
    def address(self) -> str:
        return f"{self.bracketed_host}:{self.port}"

    @property
    def bracketed_host(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host


class Runtime:
    """A framework, as the rest of rankrun sees it.

    This is a base class and not a Protocol, since every runtime relies on its defaults and overrides only
    what applies. The defaults claim nothing, so that a check which depends on one of them warns or reports
    "unchecked", and does not refuse the job. Code outside this package asks these questions, and never
    compares a runtime's name.
    """

    # The distributions that make up the framework, whose versions must agree across nodes.
    packages: tuple[str, ...] = ()
    # A regular expression for the distributions that carry its collectives, which must agree too.
    communication_packages: str = ""
    # The script trait that shows distributed use of it.
    trait: str = ""
    # The module of its probe, which follows `ranks.probes.Framework`.
    probe: str | None = None
    # The module of its benchmark, which has a `ranks.benchmark.Backend`.
    benchmark: str = ""
    # The backend that its probe reports. Empty if that is whichever of gloo and NCCL the script uses.
    probe_backend: str = ""
    # The port to use, if it is free, for the framework's own rendezvous.
    preferred_port: int | None = None
    # What a message calls the device that it needs.
    device_noun: str = "an accelerator"
    # A rank has one device, and a torch.distributed process group whose backend decides the kind of device.
    uses_process_groups: bool = False
    uses_torch_xla: bool = False
    supports_gpus: bool = False
    # It cannot train on the CPU.
    requires_accelerator: bool = False
    # Its hardware allows only some tensor, pipeline and context parallel degrees.
    restricts_parallel_layout: bool = False
    # XLA parses XLA_FLAGS exactly as the user set it, with no flag added by the framework.
    parses_xla_flags_as_given: bool = False
    can_rehearse: bool = False

    @property
    def is_framework(self) -> bool:
        """False for a program that rankrun knows nothing about."""
        return bool(self.packages)

    @property
    def uses_torch(self) -> bool:
        """Whether its ranks are sure to need torch's TCPStore, which its probe's process can then host."""
        return "torch" in self.packages

    def recognises(self, script: ScriptFacts) -> bool:
        """Whether the script certainly uses this runtime, whatever else it imports. It is asked first."""
        return False

    def variables(self, context: NodeContext, position: RankPosition) -> dict[str, str]:
        """The environment variables that a rank needs beyond torchrun's."""
        return {}

    def enclosing_job(self, context: NodeContext) -> str:
        """The name of a larger job that the framework joins by itself, without rankrun. Empty if none."""
        return ""

    # Devices

    def forces_cpu(self, environ: Mapping[str, str]) -> bool:
        """Whether an environment variable keeps the framework on the CPU."""
        return False

    def wants_cpu(self, context: NodeContext) -> bool:
        """Whether the job is meant to run on the CPU. By default, a script is if it names only gloo."""
        traits = context.traits
        return "gloo" in traits and "nccl" not in traits and "cuda" not in traits

    def why_not_cpu(self, context: NodeContext) -> str:
        """A sentence on why a job that uses a device cannot fall back to the CPU. Empty if it can."""
        return ""

    def uses_accelerator(self, context: NodeContext) -> bool:
        """Whether a job that is not meant for the CPU will use this host's kind of accelerator."""
        return False

    def drives_many(self, context: NodeContext) -> bool:
        """Whether each rank takes an equal share of the host's devices, and not just one."""
        return False

    def ranks_per_device(self, inventory: Inventory) -> int:
        """How many ranks to start for each device, when --nproc-per-node names a kind of device."""
        return 1

    def tpu_rank_counts(self, context: NodeContext) -> tuple[int, ...]:
        """The numbers of ranks among which it can divide this host's TPU. Use `tpu.rank_counts` to ask."""
        return ()

    def takes_tpu_lock(self, context: NodeContext) -> bool:
        """Whether libtpu takes its lock file, so that a process which holds that would stop the job."""
        return True

    # The network

    def collective_library(self, context: NodeContext) -> CollectiveLibrary:
        """The library that the ranks communicate through, which decides the address they listen on."""
        return "unknown"

    def connects_through_grpc(self, context: NodeContext) -> bool:
        """Whether the ranks' rendezvous uses gRPC, which an HTTP proxy would intercept."""
        return False

    def why_no_probe(self, context: NodeContext) -> str:
        """Why the probe cannot be run for this job. Empty if it can."""
        return "" if self.probe else "this runtime has no probe"


class NoFramework(Runtime):
    """Any other program. Its ranks get only torchrun's environment variables."""

    def why_no_probe(self, context: NodeContext) -> str:
        return "no framework found; name one with --runtime"
