"""Decides whether a SLURM job that has ended is requeued, and which nodes it then avoids."""

import signal
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rankrun.core.report import Report, signal_name
from rankrun.job.unhandled_signals import SIGNAL_UNHANDLED
from rankrun.platforms.slurm_control import Component, SlurmJob, SlurmNode, WarningSignal
from rankrun.ranks.signals import FORWARDED
from rankrun_preflight.findings import Finding
from rankrun_preflight.ranksets import name_hosts

# How long before the time limit a signal is taken for its warning, if the job's --signal is not known.
_USUAL_WARNING_SECONDS = 900
# SLURM sends the warning up to this much earlier than it was asked to.
EARLY_WARNING_SECONDS = 60
# SLURM sends SIGCONT together with its warning, and scancel --signal does not.
_TOGETHER_SECONDS = 2


@dataclass(frozen=True)
class Evidence:
    """What a launcher knows when the ranks have ended. `signals` holds each one's number and Unix time."""

    job: SlurmJob
    now: float
    signals: Sequence[tuple[int, float]] = ()
    warning: WarningSignal | None = None
    restarts_at_start: int = 0

    def is_near_limit(self, when: float) -> bool:
        seconds = self.warning.seconds if self.warning else _USUAL_WARNING_SECONDS
        return self.job.limit_at is not None and self.job.limit_at - when <= seconds + EARLY_WARNING_SECONDS

    @property
    def warned_by(self) -> int | None:
        """The signal that was forwarded to the ranks as the time limit's warning, if any."""
        continued = [when for signum, when in self.signals if signum == signal.SIGCONT]
        for signum, when in self.signals:
            is_from_slurm = any(abs(when - other) <= _TOGETHER_SECONDS for other in continued)
            if signum in FORWARDED and self.job.limit_at and (is_from_slurm or self.is_near_limit(when)):
                return signum
        return None


@dataclass(frozen=True)
class Decision:
    """`finding` tells the user. `exclusions` has the whole new list of each component that gains nodes."""

    finding: Finding
    requeues: bool = False
    exclusions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


def hosts_to_avoid(report: Report) -> tuple[str, ...]:
    """The bad hosts. If the coordinator itself was lost, only the finding of that loss names one."""
    return tuple(dict.fromkeys((*report.bad_hosts, *report.ending.lost_hosts)))


def may_need_requeue(report: Report, signals: Iterable[tuple[int, float]]) -> bool:
    """Whether it is worth asking SLURM about the job."""
    is_signalled = any(signum != signal.SIGCONT for signum, _ in signals)
    return is_signalled or report.ending.outcome == "interrupted" or _ended_on_bad_hosts(report)


def obstacle(job: SlurmJob, max_requeues: int) -> tuple[str, str] | None:
    """Why the job cannot be requeued, and the fix."""
    if not job.is_batch:
        return "SLURM requeues only batch jobs", "submit it with sbatch."
    if not job.may_requeue:
        fix = f"submit it with sbatch --requeue, or run: scontrol update JobId={job.id} Requeue=1"
        return "it has --no-requeue, which may be this cluster's default", fix
    if job.restarts >= max_requeues:
        times = "once" if job.restarts == 1 else f"{job.restarts} times"
        return f"it has been requeued {times}, and --max-requeues is {max_requeues}", "raise --max-requeues."
    return None


def decide(
    report: Report, evidence: Evidence, max_requeues: int, nodes: Mapping[str, Sequence[SlurmNode]]
) -> Decision | None:
    """Returns None if there is nothing to do or say. `nodes` holds each partition's, if a host is bad."""
    job, hosts = evidence.job, hosts_to_avoid(report)
    if job.restarts > evidence.restarts_at_start:  # as Lightning does on SIGUSR1, and SLURM on preemption
        return Decision(Finding("job-requeued", "warning", f"SLURM job {job.id} has been requeued"))
    time_reason = _time_reason(report, evidence)
    if not time_reason and not (job.is_running and _ended_on_bad_hosts(report)):
        return _explain_other_signal(report, evidence)
    reason = time_reason or f"it cannot go on with {name_hosts(hosts)}"
    if blocked := obstacle(job, max_requeues):
        return not_requeued(job.id, f"{reason}, but {blocked[0]}", blocked[1])
    exclusion = exclude(hosts, job.components, nodes)
    if exclusion.is_impossible and not time_reason:
        fix = "have the host repaired, or submit the job with fewer or other nodes."
        return not_requeued(job.id, f"{reason}, but {exclusion.notes[0]}", fix)
    headline = f"requeueing SLURM job {job.id} ({job.restarts + 1} of at most {max_requeues}): {reason}"
    message = "\n".join([headline, *(f"{note[0].upper()}{note[1:]}." for note in exclusion.notes)])
    return Decision(Finding("job-requeued", "warning", message, hosts=hosts), True, exclusion.lists)


def not_requeued(job_id: str, reason: str, fix: str = "") -> Decision:
    return Decision(Finding("not-requeued", "warning", f"SLURM job {job_id} is not requeued: {reason}", fix))


def _ended_on_bad_hosts(report: Report) -> bool:
    is_hosts_fault = report.is_hosts_fault or bool(report.ending.lost_hosts)
    return is_hosts_fault and report.ending.outcome not in ("ok", "interrupted")


def _time_reason(report: Report, evidence: Evidence) -> str:
    """Says how the time limit ended the job. It is empty if something else did."""
    job, outcome, warned_by = evidence.job, report.ending.outcome, evidence.warned_by
    if outcome == "refused":
        return ""
    # Ranks that got the warning may have saved their state and exited, with any code.
    has_reacted = warned_by is not None and not _reached_no_rank(report, warned_by)
    if job.has_timed_out:
        return "it reached its time limit" if has_reacted or outcome != "ok" else ""
    if not job.is_running:
        was_warned = job.shell_signal in FORWARDED and evidence.is_near_limit(evidence.now)
        return "the time limit's warning killed the batch shell" if was_warned and outcome != "ok" else ""
    if outcome == "interrupted":
        is_in_time = warned_by is not None or evidence.is_near_limit(evidence.now)
        return "it was stopped for its time limit" if is_in_time else ""
    if warned_by is not None and has_reacted:
        return f"its ranks ended after the time limit's warning, {signal_name(warned_by)}"
    return ""


def _reached_no_rank(report: Report, signum: int) -> bool:
    findings = (each for each in report.remarks if each.code == SIGNAL_UNHANDLED)
    ranks = {rank for each in findings if signal_name(signum) in each.message for rank in each.ranks}
    return report.run is None or len(ranks) == report.run.world_size


def _explain_other_signal(report: Report, evidence: Evidence) -> Decision | None:
    """Says why a signal that may have ended the ranks does not count as the warning."""
    received = [signum for signum, _ in evidence.signals if signum in FORWARDED]
    if report.ending.outcome == "interrupted":
        signum = report.ending.exit_code - 128
    elif received and evidence.warned_by is None and not _reached_no_rank(report, received[-1]):
        signum = received[-1]
    else:
        return None
    if not evidence.job.is_running:
        return None
    why = "it came too early" if evidence.job.limit_at else "the job has no limit"
    return not_requeued(
        evidence.job.id, f"{signal_name(signum)} was not the time limit's warning, since {why}"
    )


@dataclass(frozen=True)
class Exclusion:
    """`lists` is as in `Decision`. It `is_certain` if it names every host, and enough others are ready."""

    lists: Mapping[str, tuple[str, ...]]
    notes: Sequence[str]
    is_impossible: bool = False
    is_certain: bool = False


def exclude(
    hosts: Sequence[str], components: Sequence[Component], nodes: Mapping[str, Sequence[SlurmNode]]
) -> Exclusion:
    """Adds the hosts' nodes to the job's exclusions, unless the job could then never start."""
    known = {node.name: node for partition in nodes.values() for node in partition}
    own = [known.get(name, SlurmNode(name)) for component in components for name in component.nodes]
    # With --no-kill, a node that has failed is no longer one of the job's.
    names = {host: _node_name(host, [*own, *known.values()]) for host in hosts}
    bad = [name for name in dict.fromkeys(names.values()) if name]
    lists, doubts = {}, []
    for component in components if bad else ():
        if required := [name for name in bad if name in component.required]:
            return Exclusion({}, [f"the job's --nodelist requires {name_hosts(required)}"], True)
        excluded = lists[component.id] = tuple(dict.fromkeys((*component.excluded, *bad)))
        where, needed = f"partition {component.partition}", component.min_nodes
        if not (partition := nodes.get(component.partition)):
            doubts.append(f"it is not known whether {where} has enough other nodes")
            continue
        others = [node for node in partition if node.name not in excluded]
        if len(others) < needed:
            note = (
                f"without {name_hosts(excluded)}, {where} has only {len(others)} of the {needed} nodes needed"
            )
            return Exclusion({}, [note], True)
        kinds = {node.kind for node in partition if node.name in component.nodes}
        if (ready := len([node for node in others if node.is_usable and node.kind in kinds])) < needed:
            doubts.append(
                f"it may stay pending: it needs {needed} nodes, and {where} has {ready} such in service"
            )
    if unknown := [host for host, name in names.items() if not name]:
        doubts.append(f"SLURM has no node for {name_hosts(unknown)}, which is therefore not excluded")
    promise = [f"the job will not run on {name_hosts(bad)} again"] if bad else []
    return Exclusion(lists, [*promise, *doubts], is_certain=not doubts)


def _node_name(host: str, nodes: Sequence[SlurmNode]) -> str:
    """SLURM's name for a host, or "". Either name may lack the domain."""

    def short(name: str) -> str:
        return name if name.replace(".", "").isdecimal() else name.partition(".")[0].lower()

    for spell in (str, short):
        if matches := [each.name for each in nodes if spell(host) in map(spell, (each.name, *each.aliases))]:
            return matches[0]
    return ""
