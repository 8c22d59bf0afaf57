"""Accounts of waits inside XLA and inside Neuron's collectives."""

import re
from collections.abc import Iterator, Sequence

from rankrun.logs.accounts.account import Account
from rankrun.logs.clues import Clue, of_kind, ranks_of
from rankrun.logs.wording import quote, seconds, who
from rankrun_preflight.ranksets import name_ranks

_THREADS = re.compile(r"Expected (\d{1,6}) threads(?:.{0,60}only (\d{1,6}) of them)?")
_BOOTSTRAP = re.compile(r"(?i)bootstrap|CommInit|incoming connection|\broot\b|ROOT_COMM_ID")
_MEMBER = re.compile(r"rank:? (\d{1,6})/(\d{1,6})")
_TALLY = re.compile(
    r"(\d{1,6}) ?(?:out of|of|/) ?(\d{1,6}) ranks|ranks\D{0,20}(\d{1,6}) ?(?:out of|of|/) ?(\d{1,6})"
)


def stuck_rendezvous(clues: Sequence[Clue]) -> Iterator[Account]:
    if not (stuck := sorted(of_kind(clues, "xla-stuck"), key=lambda clue: clue.weight != "fatal")):
        return
    first = stuck[0]
    name = quote(first.facts.get("name", ""), 100)
    stuck_on = [clue for clue in stuck if clue.weight == first.weight]
    headline = f"an XLA rendezvous was stuck in {who(stuck_on)}"
    headline += f", which aborted{seconds([first])}" if first.weight == "fatal" else " when its log ends"
    rows = [f"It waited for: {name}"] if name else []
    fix = (
        "one device's thread is held up: take the process's stacks with py-spy before the abort. Try without "
        "custom XLA_FLAGS and fused attention kernels, and compare versions with the last run that worked."
    )
    ranks = ranks_of(stuck_on)  # the late thread is in the process that complains
    if "leader" in first.text or "clique" in name:
        ranks = set()  # all wait for another process
        rows.append("The threads wait for NCCL to connect, which needs every process of the job.")
        fix = "see that every process runs the same computation; then check the network with NCCL_DEBUG=INFO."
    elif threads := _THREADS.search(first.text):
        came = f"Only {threads[2]} of" if threads[2] else "Not all"
        rows.append(f"{came} {threads[1]} threads, one for each of the process's devices, arrived.")
    yield Account("xla-rendezvous-stuck", headline, stuck, fix, ranks, rows)


def neuron_waits(clues: Sequence[Clue]) -> Iterator[Account]:
    if not (waits := of_kind(clues, "neuron-wait")):
        return
    if not any(_BOOTSTRAP.search(clue.text) for clue in waits):
        fix = (
            "a peer may still be compiling or saving. If it never ends, see that all ranks run the same "
            "graphs with the same shapes, and that each job has its own NEURON_RT_ROOT_COMM_ID."
        )
        headline = f"a Neuron collective was still waiting for a peer{seconds(waits)}"
        yield Account("neuron-collective-timeout", headline, waits, fix)
        return
    waits.sort(key=lambda clue: (not _TALLY.search(clue.text), not _MEMBER.search(clue.text)))
    members = [(int(found[1]), int(found[2])) for clue in waits if (found := _MEMBER.search(clue.text))]
    size = max((size for _, size in members), default=0)
    came = {rank for rank, of in members if of == size}
    headline, rows, missing = f"Neuron's bootstrap timed out{seconds(waits)}", [], set()
    if tally := _TALLY.search(waits[0].text):
        headline += f": it heard from {tally[1] or tally[3]} of {tally[2] or tally[4]} ranks"
    elif members:
        headline += f": these logs show {len(came)} of {size} ranks waiting in it"
    if 0 < len(came) < size:
        absent = set(range(size)) - came
        rows = [f"{name_ranks(came)} waited; there is no such line of {name_ranks(absent)}."]
        missing = absent if len(absent) < len(came) else set()
    fix = (
        "start as many ranks as the world has, all with one NEURON_RT_ROOT_COMM_ID. If an earlier phase used "
        "more cores, it may have left WORLD_SIZE or NEURON_PJRT_PROCESSES_NUM_DEVICES behind: run each phase "
        "in a fresh process and environment, as rankrun.spawn does."
    )
    yield Account("neuron-bootstrap-timeout", headline, waits, fix, missing, rows)
