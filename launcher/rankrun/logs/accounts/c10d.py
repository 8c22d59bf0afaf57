"""Accounts of gloo, of torch's store, and of peers that vanished."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from rankrun.logs.accounts.absence import absentees, listed
from rankrun.logs.accounts.account import Account
from rankrun.logs.clues import Clue, of_kind, ranks_of
from rankrun.logs.roster import Roster
from rankrun.logs.wording import at, quote, seconds, who
from rankrun_preflight.ranksets import name_ranks

_FINGERPRINT = re.compile(
    r"Rank (\d{1,6}) is running collective: CollectiveFingerPrint\((.{1,200}?)(?:, TensorDev|\))"
)
_PARAMETERS = re.compile(r"[Rr]ank (\d{1,6}) has (?:inconsistent )?(\d{1,9} params)")
_REMOTE_HOST = re.compile(r"closed by remote peer ([\w.-]{1,80})")
_ALL_STARTED = "see that every host started, with the same world size and address and its own node rank."


def mismatches(clues: Sequence[Clue]) -> Iterator[Account]:
    if not (found := _traced_first(of_kind(clues, "mismatch"))):
        return
    calls = {
        int(rank): call
        for clue in found
        for rank, call in _FINGERPRINT.findall(clue.text) or _PARAMETERS.findall(clue.text)
    }
    counts = Counter(calls.values()).most_common()
    rows = [
        f"{name_ranks(r for r in calls if calls[r] == call)}: {quote(call, 100)}" for call, _ in counts[:3]
    ]
    has_majority = len(counts) > 1 and counts[0][1] > counts[1][1]
    odd = {rank for rank in calls if not has_majority or calls[rank] != counts[0][0]}
    fix = "make every rank call the same collectives with the same shapes and types."
    if not calls:
        fix += " TORCH_DISTRIBUTED_DEBUG=DETAIL names the rank that differs."
    headline = f"the ranks disagreed on a collective{at(found[0].locations)}"
    headline += f": {name_ranks(odd)} differed from the rest" if has_majority else ""
    yield Account("collective-mismatch", headline, found, fix, odd, rows)


def gloo_timeouts(clues: Sequence[Clue], roster: Roster) -> Iterator[Account]:
    named = _traced_first(of_kind(clues, "gloo-absent"))
    waiting = _traced_first(of_kind(clues, "gloo-timeout"))
    fix = "see what {} did last: a branch that skips the collective, or work that outlasts the timeout."
    if named:
        ranks = listed(named[0].facts["ranks"])
        headline = f"{name_ranks(ranks)} never reached the barrier{at(named[0].locations)}"
        yield Account("gloo-timeout", headline, [*named, *waiting], fix.format(name_ranks(ranks)), ranks)
    elif waiting:
        ranks, rows = absentees(ranks_of(waiting), clues, roster)
        headline = (
            f"a gloo collective timed out{seconds(waiting)} on {who(waiting)}{at(waiting[0].locations)}"
        )
        headline += f"; {name_ranks(ranks)} reported no timeout" if ranks else ""
        fix = fix.format(name_ranks(ranks) if ranks else "the other ranks")
        yield Account("gloo-timeout", headline, waiting, fix, ranks, rows)


def meetings(clues: Sequence[Clue], roster: Roster) -> Iterator[Account]:
    """Failures to come together."""
    if waiting := [clue for clue in _traced_first(of_kind(clues, "store-timeout")) if clue.weight != "hint"]:
        yield _store_timeout(waiting, clues, roster)
    if failed := _traced_first(of_kind(clues, "gloo-connect")):
        fix = (
            "set GLOO_SOCKET_IFNAME to an interface that all hosts share, and see that no host's name "
            "resolves to loopback. A peer that has died gives the same error."
        )
        yield Account(
            "gloo-connect-failed", f"gloo could not connect {who(failed)} to its peers", failed, fix
        )


def _store_timeout(waiting: list[Clue], clues: Sequence[Clue], roster: Roster) -> Account:
    ranks, rows = absentees(ranks_of(waiting), clues, roster)
    headline = f"{who(waiting)} timed out waiting for the others at the rendezvous store"
    fix = _ALL_STARTED
    if counted := [clue for clue in waiting if clue.facts.keys() & {"came", "count"}]:
        facts = counted[0].facts
        came, size = int(facts.get("came") or facts["count"]), int(facts.get("of") or facts["size"])
        headline = f"the rendezvous timed out: {came} of {size} joined"
        ranks = ranks if len(ranks) == size - came else set()
        headline += f", and {name_ranks(ranks)} never came" if ranks else ""
        waiting = [*counted, *waiting]
    elif owned := [clue for clue in waiting if "owner" in clue.facts]:
        # The message counts within a group, which is the whole job only if its "[3]" is the speaker's rank.
        in_world = all(clue.facts.get("member", str(clue.rank)) == str(clue.rank) for clue in owned)
        ranks = {int(owned[0].facts["owner"])} if in_world else ranks
        owner = name_ranks(ranks) if in_world else "the first rank of a group"
        headline = f"{owner} never reached the first NCCL collective, and {who(owned)} timed out waiting"
        fix, rows = f"see what {owner} did meanwhile; if it was only slow, raise the group's timeout.", []
    elif dialled := [clue for clue in waiting if "address" in clue.facts]:
        address = quote(dialled[0].facts["address"].replace(", ", ":"), 80)
        headline = f"{who(dialled)} timed out connecting to the rendezvous store at {address}"
        fix = "see that node 0 started, that this is its address, and that no firewall blocks the port."
        ranks, rows = ranks & {0}, []
    return Account("store-timeout", headline, waiting, fix, ranks, rows)


def lost_peers(clues: Sequence[Clue], roster: Roster) -> Iterator[Account]:
    lost = _traced_first(of_kind(clues, "peer-lost", "jax-fatal"))
    if any(clue.weight != "hint" for clue in lost):
        ranks, rows = absentees(ranks_of(lost), clues, roster)
        headline = f"{who(lost)} lost a peer{at(lost[0].locations)}, and these logs do not say why"
        fix = "add the logs of the other ranks and hosts. If none of them failed first, check the network."
        if ranks:
            rows = [f"{name_ranks(ranks)} reported no such error, and so may be the peer that went.", *rows]
            fix = f"see how {name_ranks(ranks)} ended: an early return, a kill, or a host that went down."
        # Each rank that goes is named by its neighbours, so only the first name means much.
        named = next(filter(None, (_REMOTE_HOST.search(clue.whole_text) for clue in lost)), None)
        rows += [f"NCCL first names {named[1]} as the peer."] if named else []
        yield Account(
            "peer-lost", headline, lost, fix, ranks, rows, [named[1]] if named and not ranks else []
        )


def _traced_first(clues: Sequence[Clue]) -> list[Clue]:
    return sorted(clues, key=lambda clue: (not clue.locations, clue.weight == "hint"))
