"""The faults that the campaign injects: what goes wrong, where and when."""

import itertools
import random
from dataclasses import dataclass

PHASES = ("rendezvous", "preflight", "start", "training", "ending")
HOSTS, RANKS_PER_HOST = 3, 2
# A "pause" is a SIGSTOP and a "blip" is a network cut that ends in time, so they must do no harm.
_ACTIONS = ("kill", "stop", "pause", "cut", "blip")
_KINDS = [
    *itertools.product(("agent", "coordinator"), _ACTIONS, PHASES),
    *itertools.product(["rank"], ("kill", "stop", "pause"), PHASES[2:]),
    *itertools.product(["disk"], ["fill"], PHASES),
]
random.Random(0).shuffle(_KINDS)


@dataclass(frozen=True)
class Fault:
    """One fault. `host` counts from 1, the coordinator's. `moment` is the share of the phase that passed."""

    seed: int
    target: str
    action: str
    phase: str
    host: int
    local_rank: int
    moment: float
    through_ssh: bool
    uses_torch: bool

    @classmethod
    def drawn(cls, seed):
        """Successive seeds go through every kind."""
        rng = random.Random(seed)
        target, action, phase = _KINDS[seed % len(_KINDS)]
        return cls(
            seed,
            target,
            action,
            phase,
            host=1 if target == "coordinator" else rng.randint(2 if target == "agent" else 1, HOSTS),
            local_rank=rng.randrange(RANKS_PER_HOST),
            moment=rng.random(),
            through_ssh=rng.random() < 1 / 3,
            uses_torch=rng.random() < 1 / 2 or (target, action) == ("rank", "stop"),
        )

    @property
    def is_harmless(self):
        return self.action in ("pause", "blip", "fill")

    @property
    def services(self):
        """The services that the hosts must run."""
        return ["ssh"] if self.through_ssh else []

    @property
    def ranks(self):
        """The ranks that may be blamed."""
        first = (self.host - 1) * RANKS_PER_HOST
        return {first + self.local_rank} if self.target == "rank" else {*range(first, first + RANKS_PER_HOST)}

    def __str__(self):
        job = ", ".join(["torch" if self.uses_torch else "plain", *self.services])
        return f"{self.seed}: {self.action} {self.target} of host {self.host} in {self.phase} ({job})"
