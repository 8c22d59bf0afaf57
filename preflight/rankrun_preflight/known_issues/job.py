"""What is known of a job on one host before it starts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

RUNTIMES = ("torch", "jax", "xla", "neuron", "none")
DEVICES = ("cpu", "nvidia", "amd", "tpu", "neuron")


@dataclass(frozen=True)
class Job:
    """`sources` holds the path of the script first, then those of its own modules."""

    packages: Mapping[str, str] = field(default_factory=dict)
    python: str = ""
    environ: Mapping[str, str] = field(default_factory=dict)
    arguments: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    runtime: str = "none"
    device: str = "cpu"
    family: str = ""
    nnodes: int = 1
    nproc: int = 1
    tp: int = 1
