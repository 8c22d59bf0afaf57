"""The reachability check: judges how far each rank got in a trial collective."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rankrun_preflight.findings import CheckResult, Finding
from rankrun_preflight.hosts import host_names
from rankrun_preflight.ranksets import name_hosts, name_ranks

Stage = Literal["starting", "store", "connecting", "collective", "done"]

_ACTIVITY: dict[Stage, str] = {
    "starting": "starting",
    "store": "reaching the store",
    "connecting": "connecting to the other ranks",
    "collective": "in the collective",
    "done": "finished",
}
_MAX_ROWS = 6


@dataclass(frozen=True)
class ProbeState:
    """One rank's last word. A `broken` probe failed for reasons that say nothing about the job."""

    rank: int
    stage: Stage = "starting"
    backend: str = ""
    error: str = ""
    wrong_result: bool = False
    broken: bool = False
    host: str = ""

    @property
    def settled(self) -> bool:
        return self.stage == "done" or bool(self.error)


def check_reachability(states: Sequence[ProbeState], waited: float, doubt: str = "") -> CheckResult:
    """`states` has the earliest news first. `doubt` is why the job might work though the probe did not."""
    if broken := next((state for state in states if state.broken), None):
        return CheckResult.unchecked("reachability", broken.error)
    backend = next((state.backend for state in states if state.backend), "")
    if all(state.stage == "done" for state in states):
        return CheckResult.of("reachability", [], backend)
    finding = _explain(states, backend, waited)
    if doubt:
        finding = replace(finding, severity="warning", message=f"{finding.message}\nGoing on, since {doubt}.")
    return CheckResult.of("reachability", [finding], backend)


def _explain(states: Sequence[ProbeState], backend: str, waited: float) -> Finding:
    trial = f"a trial {backend} all-reduce" if backend else "a trial all-reduce"
    interface = "NCCL_SOCKET_IFNAME" if backend == "nccl" else "GLOO_SOCKET_IFNAME"
    fix = f"check {interface}, what each host's name resolves to, and the firewall between the hosts."
    if at_fault := [state for state in states if state.wrong_result]:
        code, headline = "collective-wrong", f"{trial} gave a wrong sum on {_who(at_fault)}"
        fix = "check those hosts' devices and network adapters, or leave the hosts out."
    elif failed := [state for state in states if state.error]:
        # Later errors are usually echoes of the first.
        at_fault = [state for state in failed if state.error == failed[0].error]
        code, headline = "collective-failed", f"{trial} failed on {_who(at_fault)}"
    else:
        stages = list(_ACTIVITY)
        earliest = min((state.stage for state in states), key=stages.index)
        at_fault = [state for state in states if state.stage == earliest]
        code, headline = "collective-timeout", f"{trial} did not finish within {waited:.0f} s"
        fix += " If the hosts are only slow, raise --probe-timeout."
    ranks = tuple(sorted(state.rank for state in at_fault))
    message = "\n".join([headline, *_rows(states)])
    return Finding(code, "error", message, fix, ranks, host_names(state.host for state in at_fault))


def _rows(states: Sequence[ProbeState]) -> list[str]:
    groups: dict[str, list[ProbeState]] = {}
    for state in sorted(states, key=lambda state: not state.error):
        activity = _ACTIVITY[state.stage]
        groups.setdefault(f"failed {activity}: {state.error}" if state.error else activity, []).append(state)
    rows = [f"{_who(group)}: {text}" for text, group in groups.items()]
    if len(rows) > _MAX_ROWS:
        rows[_MAX_ROWS:] = [f"and {len(rows) - _MAX_ROWS} more"]
    return rows


def _who(states: Sequence[ProbeState]) -> str:
    return f"{name_ranks(s.rank for s in states)} ({name_hosts(s.host for s in states)})"
