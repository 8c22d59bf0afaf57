"""What `rankrun wrap` knows about its command, and what it exchanges with the command's processes.

The wrap launcher (job/wrap_agent.py) supervises the command as one process. A process of the command tells it
when it calls torchrun or joins a process group (inrank/compat/torch/takeover.py). Either gives rise to a
`NestedRequest`, which a nested launcher (cli/nested_launcher.py) carries out or checks.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from rankrun_preflight.findings import CheckResult

# It holds the path of the socket on which the wrap launcher listens.
WRAP_VARIABLE = "RANKRUN_WRAP"


@dataclass
class WrappedCommand:
    """The wrapped command. Unlike the rest of a plan, the fields with defaults change while it runs.

    `options` are those that were typed before it, and `notes` have been printed about them. `environment` is
    the one that it would have had alone. `skip` and `is_strict` are as the user gave them, which the plan's
    own checks are not.
    """

    address: str
    options: dict[str, tuple[str, ...]]
    notes: tuple[str, ...]
    environment: Mapping[str, str]
    skip: frozenset[str]
    is_strict: bool
    options_for_torchrun: tuple[str, ...]  # those given that only a launch which is taken over can use
    # A launch that was taken over restarts its own ranks, so the command is never restarted after one.
    has_launched: bool = False
    # The command's processes are waiting for a nested launcher, which is no stall and no hang.
    is_on_hold: bool = False
    # How much longer the command may take to stop, since a nested launcher has to stop its ranks first.
    extra_grace: float = 0.0
    # A nested launcher has told the outcome and written the reports.
    is_reported: bool = False


@dataclass(frozen=True)
class JobDescription:
    """A job as one of the command's processes sees it, in the words of rankrun's command line.

    A process that has `joined` a process group is its `rank`.
    """

    event: Literal["launch", "joined"]
    options: dict[str, tuple[str, ...]]
    words: tuple[str, ...]
    python: str
    directory: str
    environment: dict[str, str]
    rank: int = 0
    world_size: int = 0


@dataclass(frozen=True)
class NestedRequest:
    """What a nested launcher is to do: the job, and the options, notes and directory of the wrap launcher."""

    job: JobDescription
    options: dict[str, tuple[str, ...]]
    notes: tuple[str, ...]
    directory: str


@dataclass(frozen=True)
class NestedResult:
    """A nested launcher's answer. Its last one counts, and it starts ranks only after it has `accepted`.

    `ranks` are those of this node, or those at fault if the job failed.
    """

    accepted: bool
    why_not: str = ""
    exit_code: int | None = None
    is_interrupted: bool = False
    ranks: tuple[int, ...] = ()
    checks: tuple[CheckResult, ...] = ()
