"""The frameworks that a job may run on, with one module for each.

Each defines a `Runtime`, which answers everything that the rest of rankrun needs to know about it. Nothing
here imports a framework: only the probes do, in child processes.
"""

from collections.abc import Mapping

from rankrun.runtimes.base import NoFramework, Runtime
from rankrun.runtimes.jax import JaxRuntime
from rankrun.runtimes.neuron import NeuronRuntime
from rankrun.runtimes.torch import TorchRuntime
from rankrun.runtimes.xla import XlaRuntime

NO_FRAMEWORK = "none"
# The keys are the values of --runtime.
RUNTIMES: dict[str, Runtime] = {
    "torch": TorchRuntime(),
    "jax": JaxRuntime(),
    "xla": XlaRuntime(),
    "neuron": NeuronRuntime(),
    NO_FRAMEWORK: NoFramework(),
}
# A regular expression for the distributions that carry any runtime's collectives.
COMMUNICATION_PACKAGES = "|".join(filter(None, (each.communication_packages for each in RUNTIMES.values())))


def forces_cpu(environ: Mapping[str, str]) -> bool:
    """Whether an environment variable keeps any runtime on the CPU. The job's own need not be known."""
    return any(runtime.forces_cpu(environ) for runtime in RUNTIMES.values())
