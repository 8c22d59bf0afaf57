"""The frameworks that a job may run on, and what each needs. Nothing here imports one; see probes/."""

from collections.abc import Callable
from dataclasses import dataclass

from rankrun.runtimes import jax, neuron, xla
from rankrun.runtimes.setting import NodeContext, RankPosition


@dataclass(frozen=True)
class Runtime:
    """`probe` names a module that follows `probes.Framework`. `trait` is the sign of a distributed script.

    `variables` gives what a rank needs beyond torchrun's own.
    """

    packages: tuple[str, ...] = ()
    probe: str | None = None
    trait: str = ""
    variables: Callable[[NodeContext, RankPosition], dict[str, str]] = lambda setting, seat: {}

    @property
    def uses_torch(self) -> bool:
        """Whether its ranks are sure to need torch's store, which its probe's process can then host."""
        return "torch" in self.packages


RUNTIMES = {
    "torch": Runtime(("torch",), "rankrun.ranks.probes.torch", "torch-distributed"),
    "jax": Runtime(("jax", "jaxlib"), "rankrun.ranks.probes.jax", "jax-distributed", jax.variables),
    "xla": Runtime(("torch", "torch-xla"), "rankrun.ranks.probes.xla", "xla-distributed", xla.variables),
    "neuron": Runtime(
        ("torch", "torch-xla"), "rankrun.ranks.probes.xla", "xla-distributed", neuron.variables
    ),
    "none": Runtime(),
}
