"""Finds the rank that caused a failure, among those that it took down.

Every function takes the ranks in the order in which their trouble became known.
"""

import os
import signal
from collections.abc import Sequence
from dataclasses import replace

from rankrun.core.rank_state import Raised, RankState
from rankrun.core.report import Ending, signal_name
from rankrun.core.tracebacks import echo_line, last_traceback, summary, user_locations
from rankrun.diagnose.activity import locations
from rankrun.diagnose.proofs import Proof
from rankrun_preflight.findings import Finding, Location, Severity
from rankrun_preflight.guard import Guard
from rankrun_preflight.hardware.neuron_specs import Layout
from rankrun_preflight.ranksets import host_names, name_hosts, name_ranks

_MAX_FINDINGS = 4
_MAX_ROWS = 4
_LAST_WORDS_LINES = 12
_OOM_EVIDENCE = {
    "named": "The kernel's log names its process.",
    "in-cgroup": "It got SIGKILL, and the kernel counted an out-of-memory kill in the job's cgroup.",
    "on-host": "It got SIGKILL, and the kernel counted an out-of-memory kill on that host.",
}


def cause_is_clear(ranks: Sequence[RankState]) -> bool:
    """False while a rank that is still running could yet turn out to be the cause."""
    running = [state for state in ranks if state.returncode is None]
    first = next(filter(_at_fault, ranks), None)
    if not running or first is None:
        return not running
    if first.returncode is None:  # let it finish cleaning up
        return first.overstayed
    return not (_could_be_echo(first) and any(map(_unwinding, running)))


def find_root_cause(ranks: Sequence[RankState]) -> Ending:
    bystanders = list(filter(_is_a_bystander, ranks))
    groups = _group_alike(_causes(ranks))
    if groups:
        first = _finding(groups[0], "error")
        first = replace(first, message="\n\n".join([first.message, *_bystander_rows(bystanders)]))
        exit_code = _exit_code(groups[0][0])
    else:
        first = _lost_peer(ranks, bystanders)
        exit_code = _exit_code(bystanders[0]) if bystanders else 1
    # Whatever else was raised has been kept off the console, so it is shown here.
    listed = {state.rank for group in groups for state in group} | {state.rank for state in bystanders}
    late = _group_alike([state for state in ranks if state.raised and state.rank not in listed])
    others = [_finding(group, "warning") for group in [*groups[1:], *late]]
    return Ending("failed", exit_code, (first, *_cut_short(others)))


def fallen(ranks: Sequence[RankState]) -> set[int]:
    """Those that a peer's absence has brought down."""
    return {state.rank for state in ranks if _is_a_bystander(state)}


def fates(ranks: Sequence[RankState]) -> dict[int, str]:
    """How those ended that failed by themselves, in a few words."""
    return {state.rank: _fate(state) for state in ranks if _at_fault(state)}


def is_failing(state: RankState) -> bool:
    """By an error of its own, even if it has not ended yet."""
    return _at_fault(state) or (_unwinding(state) and not state.finished)


def exceptions(ranks: Sequence[RankState]) -> list[Finding]:
    """As warnings. They have been kept off the console."""
    raised = _group_alike([state for state in ranks if state.raised and not state.echo])
    return _cut_short([_finding(group, "warning") for group in raised])


def _fate(state: RankState) -> str:
    if state.raised:
        return f"raised {state.raised.type}"
    code = state.returncode or 0
    return f"killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"


def _is_a_bystander(state: RankState) -> bool:
    return bool(state.echo and (state.failed or state.raised))


def _could_be_echo(state: RankState) -> bool:
    """A script may catch a peer's disappearance and exit with a word of its own."""
    return (state.returncode or 0) > 0 and (not state.raised or state.raised.type.startswith("Connection"))


def _unwinding(state: RankState) -> bool:
    """It is in a `finally` or `except` block, with an exception of its own."""
    handled = state.handling
    if not handled or handled.type in ("ImportError", "ModuleNotFoundError"):  # a fallback may run for hours
        return False
    return bool(handled.exit_code and not echo_line(handled.traceback))


def _at_fault(state: RankState) -> bool:
    raised_by_itself = state.raised is not None and not state.raised.after_stop and not state.finished
    return (state.failed or raised_by_itself) and not state.echo


def _causes(ranks: Sequence[RankState]) -> list[RankState]:
    if not any(map(_at_fault, ranks)):
        # Only echoes: the cause never got as far as exiting, or a wrapper swallowed its exit code.
        unwinding = [replace(state, raised=state.handling) for state in ranks if _unwinding(state)]
        return unwinding or [state for state in ranks if state.finished and state.raised and not state.echo]
    causes = list(filter(_at_fault, ranks))
    if _could_be_echo(causes[0]):
        # A rank that died of what it was already handling when this one ended came first.
        causes.sort(key=lambda state: not _died_of_what_it_handled(state))
    raised, kind = causes[0].raised, _kind(causes[0])
    others = (s for s in ranks if s.raised and raised and s.raised.type == raised.type and not _at_fault(s))
    return causes + [state for state in others if _kind(state) == kind]


def _died_of_what_it_handled(state: RankState) -> bool:
    if not state.handling or not _unwinding(state):
        return False
    if state.raised:
        return summary(state.handling.traceback) in state.raised.traceback
    return state.handling.type == "SystemExit" and state.handling.exit_code == state.returncode


def _kind(state: RankState) -> object:
    if state.raised:
        return state.raised.type, tuple((os.path.basename(at.file), at.line) for at in _locations(state))
    return state.returncode, state.oom, state.start_error


def _group_alike(ranks: Sequence[RankState]) -> list[list[RankState]]:
    groups: dict[object, list[RankState]] = {}
    for state in ranks:
        groups.setdefault(_kind(state), []).append(state)
    return list(groups.values())


def _exit_code(state: RankState) -> int:
    if state.returncode and not state.stopped_by_us:
        return state.returncode if state.returncode > 0 else 128 - state.returncode
    return state.raised.exit_code if state.raised else 1


def _finding(group: Sequence[RankState], severity: Severity) -> Finding:
    first, who = group[0], _who(group)
    was = "was" if len(group) == 1 else "were"
    details, fix, at = [], "", _locations(first)
    if first.raised:
        code, headline = "rank-raised", f"{who} raised {first.raised.type}{_at(_locations(first))}"
        headline += " while being stopped" if first.raised.after_stop else ""
        details = [_show(first.raised), *_other_messages(group)]
        fix = f"start with the {first.raised.type}{_at(_locations(first))}." if severity == "error" else ""
        if earlier := locations([first.raised.caused_at]):
            fix, at = f"start with the line{_at(earlier)}, which {first.raised.deed}.", (*earlier, *at)
    elif first.start_error:
        code, headline = "rank-not-started", f"{who} could not be started: {first.start_error}"
        fix = "check the command, its permissions and its first line."
        if "Too many open files" in first.start_error or "temporarily unavailable" in first.start_error:
            fix = "raise the limits on open files and processes (ulimit -n, ulimit -u)."
    elif first.oom != "none":
        how = "probably killed" if first.oom == "on-host" else "killed"
        code, headline = "rank-out-of-memory", f"{who} {was} {how} by the kernel: the host ran out of memory"
        details = [_OOM_EVIDENCE[first.oom]]
        fix = "ask for more host memory, or use fewer ranks or loader workers on each host."
    elif first.returncode is not None and first.returncode < 0:
        code, headline = "rank-killed", f"{who} {was} killed by {signal_name(-first.returncode)}"
        fix = _advice_on_signal(-first.returncode)
    else:
        code, headline = "rank-exited", f"{who} exited with code {first.returncode}"
        if printed := last_traceback(first.last_words):
            details = [f"The last traceback it printed{_at(_locations(first))} says {summary(printed)}"]
        fix = "see its own output for the reason."
    if first.hidden_in and first.last_words and not first.raised:
        tail = "\n".join(first.last_words.splitlines()[-_LAST_WORDS_LINES:])
        details.append(f"The end of its standard error, which went to {first.hidden_in}:\n{tail}")
    return _against(group, code, severity, "\n".join([headline, "\n\n".join(details)]), fix, at)


def _lost_peer(ranks: Sequence[RankState], bystanders: Sequence[RankState]) -> Finding:
    """No rank failed by itself, yet some lost a connection."""
    waiting_at = _locations(bystanders[0]) if bystanders else ()
    rows = _bystander_rows(bystanders)
    if finished := [state for state in ranks if state.finished]:
        headline = f"{_who(finished)} exited with code 0 while {_who(bystanders)} still needed a collective"
        # One rank left early, or one rank went on alone.
        odd = finished if 2 * len(finished) <= len(ranks) else bystanders
        fix = "make every rank reach the same collectives; look for an early return or an uneven loop."
        return _against(odd, "rank-left-early", "error", "\n".join([headline, *rows]), fix, waiting_at)
    fallen = {state.rank for state in bystanders}
    silent = [state for state in ranks if state.rank not in fallen]
    positions: dict[tuple[Location, ...], list[RankState]] = {}
    for state in silent:
        positions.setdefault(user_locations(state.stack)[:1], []).append(state)
    rows += [f"{_who(group)} still ran{_at(at)}" for at, group in list(positions.items())[:_MAX_ROWS]]
    if bystanders and bystanders[0].raised:
        rows += ["", _show(bystanders[0].raised)]
    suspects = silent if 0 < len(silent) <= len(bystanders) else bystanders[:1]
    headline = f"a collective broke off on {_who(bystanders)}, and no rank failed before it"
    fix = "see what the ranks that still ran were doing; if there are none, check the network."
    at = (*user_locations(suspects[0].stack)[:1], *waiting_at) if suspects else ()
    return _against(suspects, "peer-lost", "error", "\n".join([headline, *rows]), fix, at)


def _bystander_rows(bystanders: Sequence[RankState]) -> list[str]:
    if not bystanders:
        return []
    first = bystanders[0]
    return [f"{_who(bystanders)} lost a peer{_at(_locations(first))} ({first.echo[:80]})"]


def _other_messages(group: Sequence[RankState]) -> list[str]:
    by_text: dict[str, list[RankState]] = {}
    for state in group:
        by_text.setdefault(summary(state.raised.traceback) if state.raised else "", []).append(state)
    rows = [f"{_who(states)}: {text}" for text, states in list(by_text.items())[1:]]
    if len(rows) > _MAX_ROWS:
        rows[_MAX_ROWS:] = [f"and {len(rows) - _MAX_ROWS} more messages"]
    return ["\n".join(rows)] if rows else []


def _cut_short(findings: list[Finding]) -> list[Finding]:
    if len(findings) < _MAX_FINDINGS:
        return findings
    kept, rest = findings[: _MAX_FINDINGS - 2], findings[_MAX_FINDINGS - 2 :]
    headlines = [finding.message.partition("\n")[0] for finding in rest[: 2 * _MAX_ROWS]]
    message = "\n".join([f"{len(rest)} more kinds of failure followed", *headlines])
    ranks = tuple(sorted(rank for finding in rest for rank in finding.ranks))
    return [*kept, Finding("more-failures", "warning", message, "add --redirects 2 to keep them all.", ranks)]


def _advice_on_signal(signum: int) -> str:
    if signum in (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE):
        return "this is a crash in native code; run with --env PYTHONFAULTHANDLER=1 to see the Python line."
    if signum == signal.SIGBUS:
        return "check that /dev/shm has room, and that no mapped file was cut short."
    return "rankrun did not send it; look for a scheduler's limit, a memory watchdog or another user."


def _show(raised: Raised) -> str:
    return (
        f"{summary(raised.traceback)}\nIts traceback is above." if raised.shown else raised.traceback.rstrip()
    )


def _locations(state: RankState) -> tuple[Location, ...]:
    return user_locations(state.raised.traceback if state.raised else last_traceback(state.last_words))


def _at(locations: Sequence[Location]) -> str:
    return f" at {os.path.basename(locations[0].file)}:{locations[0].line}" if locations else ""


def _who(ranks: Sequence[RankState]) -> str:
    return f"{name_ranks(state.rank for state in ranks)} ({name_hosts(state.host for state in ranks)})"


def _against(
    ranks: Sequence[RankState],
    code: str,
    severity: Severity,
    message: str,
    fix: str,
    at: tuple[Location, ...],
) -> Finding:
    numbers = tuple(sorted(state.rank for state in ranks))
    return Finding(code, severity, message.rstrip(), fix, numbers, host_names(s.host for s in ranks), at)


# Weighs the watch's proof against the way in which the ranks ended.


def judge(ranks: Sequence[RankState], proof: Proof | None) -> Ending:
    with Guard("the search for the cause") as guard:
        if proof is None or is_of_an_error(proof, ranks):
            return find_root_cause(ranks)
        findings = (proof.finding, *exceptions(ranks))
        # The exception may not come again, so a restart may mend it.
        return Ending("failed", 1, findings) if proof.follows_exception else Ending.diverged(findings)
    return Ending.diverged([proof.finding]) if proof else _first_failure(ranks, guard.note)


def _first_failure(ranks: Sequence[RankState], fault: str) -> Ending:
    """Its traceback has been kept off the console, and a restart may still be due."""
    first = next((state for state in ranks if state.failed), ranks[0])
    code = first.returncode or 1
    headline = f"rank {first.rank} ({first.host}) was the first to fail, and {fault}"
    message = f"{headline}\n{first.raised.traceback}" if first.raised else headline
    finding = Finding("rank-exited", "error", message, ranks=(first.rank,), hosts=(first.host,))
    return Ending("failed", code if code > 0 else 128 - code, (finding,))


def is_of_an_error(proof: Proof, ranks: Sequence[RankState]) -> bool:
    """Whether ranks wait in vain because one has failed. That is the cause then, and a restart may mend it.

    gloo answers a mismatch with a crash, so there the failure is the effect.
    """
    if proof.shows_wrong_calls:
        return False
    return any(is_failing(state) for state in ranks if state.failed or state.rank in proof.gone)


# Names a rank's place in neuronx-distributed's grid, which is how its user thinks of it.

_MAX_RANKS = 4


def with_places(finding: Finding, layout: Layout) -> Finding:
    ranks = finding.ranks if len(finding.ranks) <= _MAX_RANKS else ()
    rows = [f"rank {rank} is {place}" for rank in ranks if (place := layout.place_of(rank))]
    return replace(finding, message="\n".join([finding.message, "", *rows])) if rows else finding
