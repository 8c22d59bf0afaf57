"""Accounts of NCCL's watchdog and of NCCL's own errors."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankrun.logs.accounts.absence import absentees, listed
from rankrun.logs.accounts.account import Account
from rankrun.logs.clues import Clue, of_kind, ranks_of
from rankrun.logs.roster import Roster
from rankrun.logs.wording import at, quote, seconds, who
from rankrun_preflight.ranksets import name_ranks

_MAX_ROWS = 4
_PAIRWISE = ("SEND", "RECV", "COALESCED")  # these rightly differ between ranks, as do their numbers
_EVEN = ("ALLREDUCE", "BROADCAST", "REDUCE", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE", "ALLGATHER")
_SAME_CALLS = "make every rank call the same collectives in the same order and with the same shapes; "
_FIND = "rankrun scan finds branches on the rank, and a run under rankrun shows each rank's line."
_PEER_GONE = re.compile(r"(?i)connection (?:closed|reset)|closed by remote|remote process|broken pipe")
_CAUSES = (
    ("Duplicate GPU", "give each rank its own GPU: call torch.cuda.set_device(LOCAL_RANK) first."),
    ("shared memory|/dev/shm", "give /dev/shm more room, as with --shm-size=8g."),
    ("ibv_reg_mr|ibv_create", "lift the limit on locked memory (ulimit -l) on that host."),
    ("NET/IB|NET/OFI", "check the fabric's links and counters on both hosts; the peer may also have died."),
    ("(?i)socket|connect to", "check NCCL_SOCKET_IFNAME and the firewall; rankrun check tests the links."),
)


class _Work(NamedTuple):
    group: str
    seq: int | None
    op: str
    numel: str

    def __str__(self) -> str:
        figures = [f"SeqNum {self.seq}"] * (self.seq is not None)
        figures += [f"{self.numel} elements"] * bool(self.numel)
        figures += [f"group {self.group}"] * (self.group not in ("", "0"))
        return f"{self.op} ({', '.join(figures)})" if figures else self.op


def watchdog(clues: Sequence[Clue], roster: Roster) -> Iterator[Account]:
    timeouts = sorted(of_kind(clues, "nccl-timeout"), key=lambda clue: "op" not in clue.facts)
    statuses, stuck = of_kind(clues, "nccl-status"), of_kind(clues, "nccl-stuck")
    if timeouts:
        account = _timeout(timeouts, statuses, clues, roster)
        account.clues = [*account.clues, *statuses, *of_kind(clues, "nccl-desync")]
        yield account
    elif told := [clue for clue in statuses if "timeout" in clue.text.lower()]:
        idle = ranks_of(clue for clue in told if clue.facts["enqueued"] == clue.facts["completed"])
        suspects = idle if 2 * len(idle) <= len(ranks_of(told)) else set()
        rows = [f"{name_ranks(suspects)} had no collective in progress."] if suspects else []
        fix = "add the log of the rank whose watchdog caught the timeout."
        yield Account("nccl-timeout", f"{who(told)} heard of an NCCL timeout", told, fix, suspects, rows)
    if stuck:
        fix = (
            "a CUDA call hangs there, or a thread holds the GIL: take that rank's stack with py-spy, and "
            "look for Xid in dmesg. If it was only slow, raise TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC."
        )
        headline = f"the heartbeat monitor found NCCL's watchdog stuck on {who(stuck)}"
        all_alike = len(roster.everyone) > 1 and ranks_of(stuck) == roster.everyone
        yield Account("nccl-watchdog-stuck", headline, stuck, fix, set() if all_alike else ranks_of(stuck))


def _timeout(timeouts: list[Clue], statuses: list[Clue], clues: Sequence[Clue], roster: Roster) -> Account:
    works = _by_work(timeouts, statuses)
    usual, waiting = next(iter(works)), ranks_of(timeouts)
    rows = [f"{who(group)} timed out in {work}" for work, group in works.items()]
    if len(rows) > _MAX_ROWS:
        rows[_MAX_ROWS - 1 :] = [f"and {len(rows) - _MAX_ROWS + 1} more collectives"]
    ordered = [*works[usual], *timeouts]
    start = f"NCCL's watchdog timed out{seconds(timeouts)}"

    def account(code: str, headline: str, fix: str, ranks: set[int], *more: str) -> Account:
        return Account(code, headline, ordered, fix, ranks, [*rows, *more])

    def absent(ranks: set[int], what: str, *more: str) -> Account:
        fix = (
            f"see what {name_ranks(ranks)} did last: a branch that skips the collective, a slow save or "
            "load, or a crash. A longer timeout helps only if it was merely slow."
        )
        return account(
            "nccl-timeout", f"{start} in {usual.op}: {name_ranks(ranks)} {what}", fix, ranks, *more
        )

    def differing(odd: set[int]) -> Account:
        headline = f"{start}: {name_ranks(odd)} waited in another collective than the rest"
        if odd == waiting:
            headline = f"{start}: {name_ranks(odd)} waited in different collectives"
        return account("collective-mismatch", headline, _SAME_CALLS + _FIND, odd)

    if reported := {rank for clue in of_kind(clues, "nccl-desync") for rank in listed(clue.facts["ranks"])}:
        return absent(reported, "never joined it", "So says torch's desync report.")
    odd = _odd_ones(works)
    if odd and len({(work.group, work.seq) for work in works}) == 1:
        return differing(odd)
    behind, also_waiting = _by_status(usual, statuses, waiting)
    if behind:
        last = max(int(c.facts["enqueued"]) for c in statuses if c.rank in behind)
        row = f"{name_ranks(behind)} had enqueued no work after {last}"
        if len(behind) > len(waiting | also_waiting):
            headline = f"{start}: {name_ranks(waiting)} waited in {usual.op}, which most ranks never called"
            return account("nccl-timeout", headline, _SAME_CALLS + _FIND, waiting, row)
        return absent(behind, "never reached it", row)
    silent, notes = absentees(waiting | also_waiting, clues, roster)
    if silent and not (odd and len({work.group for work in works}) == 1 and not silent & roster.heard):
        return absent(silent, "reported no timeout, and may never have reached it", *notes)
    if odd:
        return differing(odd)
    fix = "add the logs of all ranks. The one that reports no timeout, or another SeqNum, is the suspect."
    if len(works) == 1 and len(waiting) > 1 and not notes:
        notes = ["Every rank in these logs waited in the same collective."]
        fix = (
            "if the job has more ranks, look at those. If not, suspect the network or a GPU: "
            "run rankrun check on the same hosts, and set NCCL_DEBUG=WARN."
        )
    return account("nccl-timeout", f"{start} in {usual.op}", fix, set(), *notes)


def _by_work(timeouts: Sequence[Clue], statuses: Sequence[Clue]) -> dict[_Work, list[Clue]]:
    """Each rank's first timeout, the commonest collective first."""
    groups = {
        clue.rank: clue.facts["group"]
        for clue in [*reversed(statuses), *reversed(timeouts)]
        if "group" in clue.facts and not clue.text.startswith("Received")  # that is the default group's
    }
    usual_group = next(iter(groups.values())) if len(set(groups.values())) == 1 else ""
    firsts = {clue.rank: clue for clue in reversed(timeouts)}
    whole = [clue for clue in reversed(firsts.values()) if "op" in clue.facts and clue.rank is not None]
    works: dict[_Work, list[Clue]] = {}
    for clue in whole or timeouts[:1]:
        seq, op = clue.facts.get("seq"), clue.facts.get("op", "a collective")
        numel = clue.facts.get("numel", "") if op in _EVEN else ""
        work = _Work(groups.get(clue.rank, usual_group), int(seq) if seq else None, op, numel)
        works.setdefault(work, []).append(clue)
    return dict(sorted(works.items(), key=lambda item: (-len(item[1]), -(item[0].seq or 0))))


def _odd_ones(works: dict[_Work, list[Clue]]) -> set[int]:
    """Those that differ from most. Of two equal camps, the one that is behind, or else both."""
    if len(works) < 2 or any(work.op in _PAIRWISE for work in works):
        return set()
    (usual, most), *rest = works.items()
    others = ranks_of(clue for _, group in rest for clue in group)
    if len(most) > len(others):
        # Groups count their collectives apart, so two of them may each be waiting in good order.
        return others if len(others) == 1 or all(work.group == usual.group for work in works) else set()
    if any(work.group != usual.group for work in works):
        return set()
    if len({work.seq for work in works}) == 1:
        return others | ranks_of(most)
    return ranks_of(works[min(works, key=lambda work: work.seq or 0)])


def _by_status(work: _Work, statuses: Sequence[Clue], timed_out: set[int]) -> tuple[set[int], set[int]]:
    """Of the ranks that only heard of the timeout: those that had not come so far, and those that waited."""
    behind, waiting = set(), set()
    for clue in statuses:
        comparable = not work.group or clue.facts.get("group", work.group) == work.group
        if clue.rank is None or clue.rank in timed_out or work.seq is None or not comparable:
            continue
        if int(clue.facts["enqueued"]) < work.seq and work.op not in _PAIRWISE:
            behind.add(clue.rank)
        elif clue.facts["enqueued"] != clue.facts["completed"]:
            waiting.add(clue.rank)
    return behind, waiting


def lost_its_peer(clue: Clue) -> bool:
    """Older releases report a vanished peer as a system or internal error."""
    return clue.kind == "nccl-error" and bool(_PEER_GONE.search(_last_error(clue) or clue.text))


def nccl_errors(clues: Sequence[Clue]) -> Iterator[Account]:
    errors = sorted(of_kind(clues, "nccl-error"), key=lambda clue: not clue.locations)
    warnings = of_kind(clues, "nccl-warning")
    if not errors and not warnings:
        return
    reason = next(filter(None, map(_last_error, errors)), "") or "".join(clue.text for clue in warnings[:1])
    fix = next((fix for words, fix in _CAUSES if re.search(words, reason)), "")
    fix = fix or "run again with NCCL_DEBUG=WARN: the first warning gives the reason."
    told = errors or warnings
    headline = f"NCCL failed on {who(told)}{at(told[0].locations)}"
    rows = [f"NCCL's reason: {quote(reason)}"] if reason and errors else []
    yield Account("nccl-error", headline, [*errors, *warnings], fix, ranks_of(told), rows)


def _last_error(clue: Clue) -> str:
    return clue.whole_text.partition("Last error:")[2].strip().partition("\n")[0]
