"""The reachability check: judges how far each rank's probe got in a test all-reduce."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rankrun_preflight.findings import CheckResult, Finding
from rankrun_preflight.ranksets import host_names, name_hosts, name_ranks

# The errors of a test all-reduce which prove that the job cannot work. Any other error proves nothing. The
# wording is that of NCCL 2.20 to 2.30, torch 2.4 to 2.14 and JAX 0.5 to 0.12.

NETWORK = "check {interface}what each host's name resolves to, and the firewall between the hosts."
_INTERFACE = "check {interface}that host's network interfaces, and what its name resolves to."
_INFINIBAND = "check the InfiniBand or RoCE links between those hosts, NCCL_IB_HCA and NCCL_IB_GID_INDEX."
_LIBRARY = "install the framework's library for that device, and check the device's driver."

# Each error's pattern, and its fix.
_FATAL = {
    # gloo
    r"Unable to find (address|interface) for": _INTERFACE,
    r"ss1\.ss_family == ss2\.ss_family": "give all hosts addresses of one family, IPv4 or IPv6.",
    r"timed out connecting|Connect timeout": NETWORK,
    # Older releases of gloo lose the reason why a connection was refused.
    r"(connectFullMesh failed with|context initialization failed:) no error": NETWORK,
    # The store
    r"client socket has (timed out|failed to connect)": NETWORK,
    # The OS's errors for a failed connection, which all of these libraries quote
    r"[Cc]onnect.*(Connection refused|Connection timed out|No route to host|Network is unreachable"
    r"|Software caused connection abort)": NETWORK,
    # NCCL
    r"no socket interface found|No usable listening interface|NET/Socket : no interface": _INTERFACE,
    r"network \S+ not found|Failed to initialize any NET plugin": "correct NCCL_NET, or install that plugin.",
    r"Got completion from peer|Attempted to connect incompatible devices": _INFINIBAND,
    r"Error while creating shared memory segment": "give that host a larger /dev/shm.",
    r"Mismatched NCCL version": "install one release of NCCL on all hosts.",
    # JAX and torch-xla
    r"Unable to initialize backend": _LIBRARY,
    r"Failed to open .*libtpu|libtpu not found|No module named 'libneuronxla'": _LIBRARY,
}
# These say only that another rank has given up.
_SECONDARY = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Socket (unexpectedly )?closed|Broken pipe"
)


def is_secondary(error: str) -> bool:
    return bool(_SECONDARY.search(error))


def fix_if_fatal(errors: Sequence[str]) -> str:
    """The first error's fix if all errors are fatal, else empty.

    An unknown one may have caused the others.
    """
    fixes = [
        next((fix for pattern, fix in _FATAL.items() if re.search(pattern, error)), "") for error in errors
    ]
    return fixes[0] if all(fixes) else ""


ProbeStage = Literal["starting", "store", "within", "connecting", "collective", "done"]

_ACTIVITY: dict[ProbeStage, str] = {
    "starting": "starting",
    "store": "reaching the store",
    "within": "in the collective within the host",
    "connecting": "connecting to the other ranks",
    "collective": "in the collective",
    "done": "finished",
}
_CPU_ON_PURPOSE = {"JAX": "JAX_PLATFORMS=cpu", "XLA": "PJRT_DEVICE=CPU"}
_MAX_ROWS = 6


@dataclass(frozen=True)
class ProbeState:
    """The latest state of one rank's probe.

    - `broken` means that the probe failed for a reason that says nothing about the job.
    - `world` is the world size that the probe saw.
    - `fell_back` means that it ran on the CPU, although the job is meant for the host's accelerator.
    - `passed_within` means that a collective among the ranks of its own host has finished.
    - `why_sockets` is set if NCCL reached other hosts through sockets (see `sockets.why_sockets`).
    """

    rank: int
    stage: ProbeStage = "starting"
    backend: str = ""
    error: str = ""
    wrong_result: bool = False
    broken: bool = False
    world: int = 0
    fell_back: bool = False
    host: str = ""
    passed_within: bool = False
    why_sockets: str = ""

    @property
    def settled(self) -> bool:
        return self.stage == "done" or bool(self.error)


def check_reachability(states: Sequence[ProbeState], waited: float, doubt: str = "") -> CheckResult:
    """The check's result. `states` are in order of arrival, and `doubt` is why the job might still work."""
    if broken := next((state for state in states if state.broken), None):
        where = f"on {broken.host}: " if len({state.host for state in states}) > 1 else ""
        return CheckResult.unchecked("reachability", where + broken.error)
    backend = next((state.backend for state in states if state.backend), "")
    all_done = all(state.stage == "done" for state in states)
    finding = _wrong_world(states, backend) or (None if all_done else _explain(states, backend, waited))
    if finding is None:
        return CheckResult.of("reachability", [], backend)
    return CheckResult.of("reachability", [downgraded(finding, doubt)], backend)


def downgraded(finding: Finding, reason: str) -> Finding:
    """The finding as a warning, if there is a `reason` why the job might work all the same."""
    if not reason or finding.severity == "warning":
        return finding
    return replace(finding, severity="warning", message=f"{finding.message}\nContinuing, since {reason}.")


def _wrong_world(states: Sequence[ProbeState], backend: str) -> Finding | None:
    """The finding for a collective that ran on the CPU by mistake, or among only some of the ranks."""
    if at_fault := [state for state in states if state.fell_back]:
        code = "cpu-fallback"
        message = f"{_who(at_fault)} fell back to the CPU, although the host has an accelerator"
        fix = "install the framework's build for that device, and check its driver."
        on_cpu = _CPU_ON_PURPOSE.get(backend, "CUDA_VISIBLE_DEVICES to nothing")
        fix += f" To run on the CPU on purpose, set {on_cpu}."
    elif at_fault := [state for state in states if 0 < state.world < len(states)]:
        sizes = " or ".join(map(str, sorted({state.world for state in at_fault})[:3]))
        code, message = "world-split", f"{_who(at_fault)} formed worlds of {sizes}, not one of {len(states)}"
        message += "\nCollectives would return without error, each with a part of the result."
        fix = "check the environment variables that describe the topology on each host."
        if backend == "XLA":
            fix += " On the CPU, torch-xla cannot communicate: use one rank, or gloo."
    else:
        return None
    return _finding_on(at_fault, code, message, fix)


def _explain(states: Sequence[ProbeState], backend: str, waited: float) -> Finding:
    test = f"a test {backend} all-reduce" if backend else "a test all-reduce"
    interface = {"nccl": "NCCL_SOCKET_IFNAME, ", "JAX": "", "XLA": ""}.get(backend, "GLOO_SOCKET_IFNAME, ")
    fix, doubt = NETWORK, ""
    if at_fault := [state for state in states if state.wrong_result]:
        code, headline = "collective-wrong", f"{test} gave a wrong sum on {_who(at_fault)}"
        fix = "check those hosts' devices and network adapters, or leave the hosts out."
    elif failed := [state for state in states if state.error]:
        # Later errors are usually caused by the first.
        causes = [state.error for state in failed if not is_secondary(state.error)] or [failed[0].error]
        at_fault = [state for state in failed if state.error == causes[0]]
        code, headline = "collective-failed", f"{test} failed on {_who(at_fault)}"
        if not (fix := fix_if_fatal(causes)):
            fix = "no action is needed if the job runs. RANKRUN_DEBUG=1 shows the whole error."
            doubt = "this error does not prove that the job will fail"
    else:
        stages = list(_ACTIVITY)
        earliest = min((state.stage for state in states), key=stages.index)
        at_fault = [state for state in states if state.stage == earliest]
        code, headline = "collective-timeout", f"{test} did not finish within {waited:.0f} s"
        fix += " If the hosts are only slow, raise --probe-timeout."
        if earliest == "starting":
            fix = "raise --probe-timeout, or check that those hosts can resolve the master address."
            doubt = "those ranks had not yet tried the network"
    if all(state.stage == "within" for state in at_fault):
        headline += f", within {name_hosts(state.host for state in at_fault)}"
        if fix.startswith(NETWORK):
            fix = "check that host's devices, its /dev/shm and its own firewall: no other host was involved."
    elif not (doubt or at_fault[0].wrong_result) and _only_across(states):
        headline += ", across hosts; within each it worked"
    message = "\n".join([headline, *_rows(states)])
    return downgraded(_finding_on(at_fault, code, message, fix.format(interface=interface)), doubt)


def _only_across(states: Sequence[ProbeState]) -> bool:
    """Whether the collective worked within each host. A rank that is alone on its host has no such step."""
    ranks_on = Counter(state.host for state in states)
    shared = [state for state in states if ranks_on[state.host] > 1]
    return bool(shared) and all(state.passed_within for state in shared)


def _finding_on(at_fault: Sequence[ProbeState], code: str, message: str, fix: str) -> Finding:
    ranks = tuple(sorted(state.rank for state in at_fault))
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
