"""Accounts of JAX's coordination service, whose tasks are the ranks."""

import re
from collections.abc import Iterator, Sequence

from rankrun.logs.accounts.account import Account
from rankrun.logs.clues import Clue, of_kind
from rankrun.logs.wording import at, quote, who
from rankrun_preflight.ranksets import name_ranks

_TASK = r"(?:/job:[\w-]{1,60}/replica:\d{1,6}/task:)?(\d{1,6})"
_REACHED = re.compile(r"reached the barrier: (\d{1,7})/(\d{1,7})")
_FIRST = re.compile(rf"first task at the barrier: {_TASK}")
_LIST = re.compile(r"(?i)timed out task names:|stopped sending heartbeats\):")
_NAME = re.compile(rf"[\s,]{{0,9}}{_TASK}(?![\w.:/%-])")
_NEVER_CAME = (
    "start the program on every host, with one coordinator address and process count, and a process id of "
    "its own. If hosts are only slow to start, raise initialization_timeout."
)


def heartbeats(clues: Sequence[Clue]) -> Iterator[Account]:
    if lost := of_kind(clues, "jax-heartbeat"):
        first = next((clue for clue in lost if "task" in clue.facts or _tasks(clue)), lost[0])
        ranks = {int(first.facts["task"])} if "task" in first.facts else _tasks(first)
        name = name_ranks(ranks) if ranks else "a process"
        fix = (
            f"see how the log of {name} ends, and its host's events: a crash, a memory kill or a preemption."
        )
        headline = f"{name} stopped sending heartbeats to JAX's coordination service"
        yield Account("jax-heartbeat-lost", headline, [first, *lost], fix, ranks)


def barriers(clues: Sequence[Clue]) -> Iterator[Account]:
    failed = of_kind(clues, "jax-barrier")
    # The shutdown barrier fails in the wake of any other.
    failed.sort(key=lambda c: ("Shutdown" in c.facts.get("name", "Shutdown"), not _tasks(c), not c.locations))
    starts = of_kind(clues, "jax-start", "tpu-start")
    if failed:
        yield _barrier(failed, starts)
    elif twice := [clue for clue in starts if "twice" in clue.facts]:
        rank = int(twice[0].facts["twice"])
        fix = "give each process its own process id; after a crash, restart all of them."
        yield Account("jax-start-failed", f"rank {rank} joined JAX's coordinator twice", twice, fix, {rank})
    elif starts:
        headline = "JAX's processes did not all come together at the start"
        if all(clue.kind == "tpu-start" for clue in starts):
            headline = "the TPU backend was still waiting for the slice's other hosts when the log ends"
        yield Account("jax-start-failed", headline, starts, _NEVER_CAME)
    elif waiting := of_kind(clues, "jax-key"):
        headline = f"{who(waiting)} timed out waiting for another process's key{at(waiting[0].locations)}"
        fix = "see which process did not get that far; the key's name may end in its index."
        yield Account("jax-barrier-timeout", headline, waiting, fix)


def lost_coordinator(clues: Sequence[Clue]) -> Iterator[Account]:
    if lost := of_kind(clues, "jax-leader"):
        fix = "see how rank 0, which runs the service, ended. If it ran on, check the network."
        yield Account("jax-coordinator-lost", f"{who(lost)} lost JAX's coordination service", lost, fix, {0})


def _barrier(failed: Sequence[Clue], starts: Sequence[Clue]) -> Account:
    first = failed[0]
    name, late = first.facts.get("name", "").rstrip("."), _tasks(first)
    counted = next(filter(None, (_REACHED.search(clue.whole_text) for clue in failed)), None)
    came, size = (int(counted[1]), int(counted[2])) if counted else (0, 0)
    tally = f" ({came} of {size} arrived)" if counted else ""
    missing = name_ranks(late) if late else "some ranks"
    absent = size - came
    rows = [f"JAX names only {len(late)} of the {absent} that are missing."] if 0 < len(late) < absent else []
    if "Init]" in name or name.startswith("PjRT_Client_Connect") or "register" in name:
        headline = f"{missing} never joined JAX's coordinator: its start barrier timed out{tally}"
        return Account("jax-start-failed", headline, [*failed, *starts], _NEVER_CAME, late, rows)
    is_shutdown = "Shutdown" in name
    barrier = "JAX's shutdown barrier" if is_shutdown else f"JAX's barrier {quote(name, 60)}".rstrip()
    if came == 1 and size > 2 and (early := _FIRST.search(first.whole_text)):
        headline = f"{barrier} timed out{tally}: rank {early[1]} was there alone"
        how = "ended before the others: an early return or an error" if is_shutdown else "went there alone"
        fix = f"see why rank {early[1]} {how}. Look for a test of jax.process_index()."
        return Account("jax-barrier-timeout", headline, failed, fix, {int(early[1])})
    fix = f"see what {missing} did meanwhile: slow storage, a crash, or a branch that skips the barrier."
    if is_shutdown:
        rows.append("The others had ended their program, and waited to shut down.")
        fix = (
            "look for work that only some processes do, such as profiling or saving under a test of "
            "jax.process_index(): a sharded computation needs them all. rankrun scan finds such tests."
        )
    headline = f"{barrier} timed out{tally}: {missing} never reached it"
    return Account("jax-barrier-timeout", headline, failed, fix, late, rows)


def _tasks(clue: Clue) -> set[int]:
    """The names in a message's list. Other processes' lines may come between them."""
    text = clue.whole_text.replace("\\n", "\n")
    if not (heading := _LIST.search(text)):
        return set()
    tasks = set()
    for index, line in enumerate(text[heading.end() :].split("\n")):
        position, names = 0, []
        while name := _NAME.match(line, position):
            position = name.end()
            names.append(int(name[1]))
        if index == 0 or "/job:" in line or not line[position:].strip():
            tasks.update(names)
        if line[position:].strip() and (tasks or index > 3):
            break
    return tasks
