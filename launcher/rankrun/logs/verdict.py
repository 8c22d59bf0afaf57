"""Tells cause from echo. The kind of a clue decides: the order of several ranks' lines says little."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rankrun.logs.accounts import c10d, failures, jax, memory, nccl, xla
from rankrun.logs.accounts.account import Account
from rankrun.logs.clues import Clue, of_kind, ranks_of
from rankrun.logs.roster import Roster
from rankrun.logs.survival import lasting
from rankrun.logs.wording import at, cite, quote, scrub, who
from rankrun_preflight.findings import Finding, Severity

_MAX_OTHERS = 2
_MAX_ECHO_ROWS = 3
_ECHOES = {
    "timed out in NCCL": ("nccl-timeout", "nccl-stuck"),
    "timed out waiting": (
        "gloo-timeout",
        "gloo-absent",
        "store-timeout",
        "xla-stuck",
        "neuron-wait",
        "jax-key",
    ),
    "lost a peer": ("peer-lost", "gloo-connect"),
    "got an NCCL error": ("nccl-error",),
    "got an error from JAX's coordinator": (
        "jax-barrier",
        "jax-heartbeat",
        "jax-start",
        "jax-leader",
        "jax-fatal",
    ),
}
_WAITS = tuple(kind for kinds in _ECHOES.values() for kind in kinds)
# What is raised because another process has gone, though the message names no collective library.
_ECHO = re.compile(r"Dist\w+Error|Actor\w*Error|RuntimeError: (?:Connection reset by peer|Broken pipe)")
# These are as often a dropped download, which is a cause.
_CUT_OFF = re.compile(r"Connection(?:Reset|Refused|Aborted)Error|BrokenPipeError|EOFError|thread exited")


def verdict(clues: Sequence[Clue], roster: Roster) -> tuple[Finding, ...]:
    clues = [replace(clue, kind="peer-lost") if nccl.lost_its_peer(clue) else clue for clue in lasting(clues)]
    clues += _claimed(clues, roster)
    own, doubtful = _own_failures(clues, roster)
    cause = next(iter(own), None) or next(_shared_failures(clues, roster, doubtful), None)
    if cause is None:
        return ()
    cause.rows += _echo_rows(cause, clues)
    # The launcher's report of a rank's end adds nothing to the reason for it.
    others = [account for account in own[1:] if not account.ranks or set(account.ranks) - set(cause.ranks)]
    others = [account for account in others if account.ranks or account.clues[0].kind != "exit"]
    findings = [_finding(replace(a, fix="", rows=[]), "warning", roster) for a in others[:_MAX_OTHERS]]
    if rest := others[_MAX_OTHERS:]:
        ranks = tuple(sorted({rank for account in rest for rank in account.ranks}))
        message = f"the logs show {len(rest)} more {'kinds' if rest[1:] else 'kind'} of failure"
        findings.append(Finding("more-failures", "warning", message, ranks=ranks))
    return (_finding(cause, "error", roster), *findings)


def _claimed(clues: Sequence[Clue], roster: Roster) -> list[Clue]:
    """Older releases put no rank on a traceback. If a file has one kind, it is of the ranks that failed."""
    said = [clue for clue in clues if clue.exception and clue.weight != "hint" and clue.kind != "stopped"]
    explained = ranks_of(said)
    failed: dict[str, list[Clue]] = {}
    for clue in failures.own_exits(clues, roster):
        if clue.rank is not None and clue.rank not in explained and clue.facts.get("code") == "1":
            failed.setdefault(clue.file, []).append(clue)
    unsigned: dict[str, list[Clue]] = {}
    for clue in said:
        if clue.rank is None and clue.speaker.local is None and clue.speaker.task is None:
            unsigned.setdefault(clue.file, []).append(clue)
    claimed = []
    for file, group in unsigned.items():
        own = [clue for clue in group if clue.kind not in _WAITS]
        # A lone failure is that of the rank which had a reason; the rest were stopped as they complained.
        if own and len(ranks_of(failed.get(file, ()))) == 1:
            group = own
        if len({(clue.kind, clue.exception) for clue in group}) == 1:
            claimed += [replace(group[0], rank=end.rank, host=end.host) for end in failed.get(file, ())]
    return claimed


def _own_failures(clues: Sequence[Clue], roster: Roster) -> tuple[list[Account], list[Account]]:
    """Those that no other rank's failure explains, the likeliest cause first; and those that one might."""
    waits = [clue for clue in of_kind(clues, *_WAITS) if clue.weight != "hint"]
    waited, exits = ranks_of(waits), failures.own_exits(clues, roster)
    firm, hints, cut_off, echoing = [], [], [], []
    for clue in _before_the_end(clues, waits):
        start = clue.text[:120] if clue.kind == "raised" else ""
        if clue.weight == "hint":
            if not (_ECHO.search(start) or _CUT_OFF.search(start)):
                hints.append(clue)
        elif _ECHO.search(start):
            echoing.append(clue)
        elif _CUT_OFF.search(start):
            cut_off.append(clue)
        else:
            firm.append(clue)
    accounts = _plain_failures(firm, exits, waits)
    accounts = accounts or list(failures.exceptions([c for c in cut_off if c.rank not in waited]))
    if not accounts:  # a rank may have swallowed its failure, and so left the others waiting
        unsure = {None, *waited}
        accounts = [*memory.device_memory(hints), *memory.host_memory(hints, ())]
        accounts += failures.exceptions([c for c in hints if not waits or c.rank not in unsure])
    # An exit with no word is the cause only if none of the complaints can be that rank's.
    if not accounts and waits and not echoing and all(clue.rank is not None for clue in waits):
        spoke = {None, *ranks_of(clue for clue in clues if clue.kind != "exit" and clue.weight != "hint")}
        mute = [clue for clue in exits if clue.rank not in spoke]
        accounts = list(failures.exits(mute)) if 2 * len(ranks_of(mute)) <= len(roster.everyone) else []
    return accounts, [*failures.exceptions(echoing), *failures.exits(exits)]


def _plain_failures(firm: Sequence[Clue], exits: Sequence[Clue], waits: Sequence[Clue]) -> list[Account]:
    # A rank that has lost its collective aborts, crashes or is cleared away.
    excused = {*ranks_of(waits), *([None] if of_kind(waits, "nccl-timeout") else [])}
    signalled = [c for c in exits if failures.signal_of(c) not in ("", "SIGABRT") and c.rank not in excused]
    killed = [clue for clue in signalled if failures.signal_of(clue) == "SIGKILL"]
    raised = of_kind(firm, "raised")
    full = list(memory.host_memory(firm, killed or [c for c in raised if "by signal: Killed" in c.text]))
    ended = list(failures.exits([c for c in signalled if not full or failures.signal_of(c) != "SIGKILL"]))
    thrown = _by_launchers_word(list(failures.exceptions(raised)), exits)
    first = next((clue for clue in signalled if "failed (exitcode" in clue.text), None)
    rest = ended + thrown if first and first.rank not in ranks_of(raised) else thrown + ended
    return [*full, *memory.device_memory(firm), *failures.local_errors(firm), *rest, *c10d.mismatches(firm)]


def _before_the_end(clues: Sequence[Clue], waits: Sequence[Clue]) -> list[Clue]:
    """Without what a process raised after its collective had failed, or after the job was told to stop."""
    broke = {(c.file, c.rank): c for c in reversed(waits) if c.rank is not None and c.weight != "logged"}
    stops = {
        clue.file: clue
        for clue in reversed(of_kind(clues, "cancelled", "stopped"))
        if clue.kind == "cancelled" or "death signal" in clue.text
    }

    def is_late(clue: Clue) -> bool:
        if clue.rank is not None and (end := broke.get((clue.file, clue.rank))) and clue.follows(end):
            return True
        if not (stop := stops.get(clue.file)) or not clue.follows(stop):
            return False
        if stop.kind == "stopped":
            return clue.weight != "uncaught"
        # A scheduler that cancels for no reason of its own may do so because a task failed.
        return stop.facts.get("why", "TASK FAILURE") != "TASK FAILURE"

    return [clue for clue in clues if clue.kind not in ("raised", "device-error") or not is_late(clue)]


def _by_launchers_word(accounts: list[Account], exits: Sequence[Clue]) -> list[Account]:
    """Among exceptions: the uncaught, then that of the rank which its launcher saw fail first."""
    first = ranks_of(clue for clue in exits if "failed (exitcode" in clue.text)
    return sorted(
        accounts,
        key=lambda a: (all(clue.weight != "uncaught" for clue in a.clues), first.isdisjoint(a.ranks)),
    )


def _shared_failures(clues: Sequence[Clue], roster: Roster, doubtful: list[Account]) -> Iterator[Account]:
    """In the order in which each brings the later ones about."""
    cancelled = list(failures.cancellations(clues))
    yield from (account for account in cancelled if "time limit" not in account.headline)
    errors, timeouts = of_kind(clues, "nccl-error"), of_kind(clues, "nccl-timeout")
    # A watchdog's abort breaks the connections of the rest.
    if errors and not (timeouts and all(clue.follows(timeouts[0]) for clue in errors)):
        yield from nccl.nccl_errors(clues)
    if any(clue.weight == "fatal" for clue in of_kind(clues, "xla-stuck")):
        yield from xla.stuck_rendezvous(clues)
    yield from jax.heartbeats(clues)
    for account in nccl.watchdog(clues, roster):
        warnings = of_kind(clues, "nccl-warning")
        account.rows += [f"NCCL warned at {cite(clue)}: {quote(clue.text, 140)}" for clue in warnings[:1]]
        yield account
    yield from c10d.gloo_timeouts(clues, roster)
    yield from jax.barriers(clues)
    yield from xla.stuck_rendezvous(clues)
    yield from xla.neuron_waits(clues)
    yield from c10d.meetings(clues, roster)
    yield from cancelled  # a job that hangs also runs out of time
    if any(re.search("NET/(IB|OFI)", clue.text) for clue in of_kind(clues, "nccl-warning")):
        yield from nccl.nccl_errors(clues)
    lost = of_kind(clues, "peer-lost", "jax-leader", "jax-fatal")
    for account in failures.stops(of_kind(clues, "cancelled", "stopped")):
        if lost and all(clue.follows(account.clues[0]) for clue in lost):
            yield account
    yield from jax.lost_coordinator(clues)
    yield from c10d.lost_peers(clues, roster)
    yield from doubtful
    yield from failures.stops(clues)


def _echo_rows(cause: Account, clues: Sequence[Clue]) -> list[str]:
    told = {id(clue) for clue in cause.clues}
    covered = ranks_of(cause.clues) | set(cause.ranks)
    rest = [clue for clue in clues if id(clue) not in told and clue.weight != "hint"]
    if cause.code.startswith("jax-"):
        rest = [clue for clue in rest if not clue.kind.startswith("jax-")]
    groups = {what: of_kind(rest, *kinds) for what, kinds in _ECHOES.items()}
    groups["got SIGTERM"] = [clue for clue in of_kind(rest, "exit") if failures.signal_of(clue) == "SIGTERM"]
    rows = []
    for what, group in groups.items():
        if group := [clue for clue in group if clue.rank not in covered]:
            covered |= ranks_of(group)
            first = min(group, key=lambda clue: not clue.locations)
            rows.append(f"Echo: {who(group)} {what}{at(first.locations)} ({cite(first)})")
    return rows[:_MAX_ECHO_ROWS]


def _finding(account: Account, severity: Severity, roster: Roster) -> Finding:
    first = account.clues[0]
    at_fault = [clue for clue in account.clues if clue.rank in account.ranks]
    if first.kind not in _WAITS and first.kind not in ("cancelled", "stopped", "mismatch", "host-oom"):
        at_fault = list(account.clues)
    hosts = {*account.hosts, *roster.hosts_of(account.ranks), *(clue.host for clue in at_fault if clue.host)}
    message = "\n".join([account.headline, f"{cite(first)}: {quote(first.text)}", *account.rows])
    locations = next((clue.locations for clue in [*at_fault, *account.clues] if clue.locations), ())
    ranks = tuple(sorted(account.ranks))
    return Finding(
        account.code, severity, scrub(message), account.fix, ranks, tuple(sorted(hosts)), locations
    )
