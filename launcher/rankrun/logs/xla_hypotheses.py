"""Hypotheses about JAX's coordination service, XLA's rendezvous, and Neuron's collectives.

The "tasks" of JAX's coordination service are the job's ranks.
"""

import re
from collections.abc import Iterator, Sequence

from rankrun.logs.events import (
    Event,
    of_kind,
    ranks_of,
)
from rankrun.logs.hypotheses import (
    Hypothesis,
    at,
    quote,
    seconds,
    who,
)
from rankrun_preflight.ranksets import name_ranks

_TASK = r"(?:/job:[\w-]{1,60}/replica:\d{1,6}/task:)?(\d{1,6})"
_REACHED = re.compile(r"reached the barrier: (\d{1,7})/(\d{1,7})")
_FIRST = re.compile(rf"first task at the barrier: {_TASK}")
_LIST = re.compile(r"(?i)timed out task names:|stopped sending heartbeats\):")
_NAME = re.compile(rf"[\s,]{{0,9}}{_TASK}(?![\w.:/%-])")
_NEVER_JOINED_FIX = (
    "start the program on every host, with one coordinator address and process count, and a process id of "
    "its own. If hosts are only slow to start, raise initialization_timeout."
)

_THREADS = re.compile(r"Expected (\d{1,6}) threads(?:.{0,60}only (\d{1,6}) of them)?")
_BOOTSTRAP = re.compile(r"(?i)bootstrap|CommInit|incoming connection|\broot\b|ROOT_COMM_ID")
_MEMBER = re.compile(r"rank:? (\d{1,6})/(\d{1,6})")
_RANK_COUNT = re.compile(
    r"(\d{1,6}) ?(?:out of|of|/) ?(\d{1,6}) ranks|ranks\D{0,20}(\d{1,6}) ?(?:out of|of|/) ?(\d{1,6})"
)


def explain_lost_heartbeats(events: Sequence[Event]) -> Iterator[Hypothesis]:
    if lost := of_kind(events, "jax-heartbeat"):
        first = next((event for event in lost if "task" in event.facts or _tasks(event)), lost[0])
        ranks = {int(first.facts["task"])} if "task" in first.facts else _tasks(first)
        name = name_ranks(ranks) if ranks else "a process"
        fix = f"check the end of the log of {name}, and its host, for a crash, an OOM kill or a preemption."
        headline = f"{name} stopped sending heartbeats to JAX's coordination service"
        yield Hypothesis("jax-heartbeat-lost", headline, [first, *lost], fix, ranks)


def explain_barriers(events: Sequence[Event]) -> Iterator[Hypothesis]:
    """Explains a timeout at one of JAX's barriers, at its start-up, or in its key-value store."""
    failed = of_kind(events, "jax-barrier")
    # The shutdown barrier fails after any other one has, so it is considered last.
    failed.sort(key=lambda c: ("Shutdown" in c.facts.get("name", "Shutdown"), not _tasks(c), not c.locations))
    starts = of_kind(events, "jax-start", "tpu-start")
    if failed:
        yield _barrier(failed, starts)
    elif twice := [event for event in starts if "twice" in event.facts]:
        rank = int(twice[0].facts["twice"])
        fix = "give each process its own process id; after a crash, restart all of them."
        yield Hypothesis(
            "jax-start-failed", f"rank {rank} joined JAX's coordinator twice", twice, fix, {rank}
        )
    elif starts:
        headline = "not all of JAX's processes joined the coordinator at start-up"
        if all(event.kind == "tpu-start" for event in starts):
            headline = "the TPU backend was still waiting for the slice's other hosts at the end of the log"
        yield Hypothesis("jax-start-failed", headline, starts, _NEVER_JOINED_FIX)
    elif waiting := of_kind(events, "jax-key"):
        headline = f"{who(waiting)} timed out waiting for another process's key{at(waiting[0].locations)}"
        fix = "find out which process did not get that far. The key's name may end in its index."
        yield Hypothesis("jax-barrier-timeout", headline, waiting, fix)


def explain_lost_coordinator(events: Sequence[Event]) -> Iterator[Hypothesis]:
    if lost := of_kind(events, "jax-leader"):
        fix = "find out how rank 0, which runs the service, ended. If it kept running, check the network."
        yield Hypothesis(
            "jax-coordinator-lost", f"{who(lost)} lost JAX's coordination service", lost, fix, {0}
        )


def _barrier(failed: Sequence[Event], starts: Sequence[Event]) -> Hypothesis:
    first = failed[0]
    name, late = first.facts.get("name", "").rstrip("."), _tasks(first)
    counted = next(filter(None, (_REACHED.search(event.whole_text) for event in failed)), None)
    came, size = (int(counted[1]), int(counted[2])) if counted else (0, 0)
    count_text = f" ({came} of {size} arrived)" if counted else ""
    missing = name_ranks(late) if late else "some ranks"
    absent = size - came
    rows = [f"JAX names only {len(late)} of the {absent} that are missing."] if 0 < len(late) < absent else []
    if "Init]" in name or name.startswith("PjRT_Client_Connect") or "register" in name:
        headline = f"{missing} never joined JAX's coordinator: its start barrier timed out{count_text}"
        return Hypothesis("jax-start-failed", headline, [*failed, *starts], _NEVER_JOINED_FIX, late, rows)
    is_shutdown = "Shutdown" in name
    barrier = "JAX's shutdown barrier" if is_shutdown else f"JAX's barrier {quote(name, 60)}".rstrip()
    if came == 1 and size > 2 and (early := _FIRST.search(first.whole_text)):
        headline = f"{barrier} timed out{count_text}: rank {early[1]} was there alone"
        how = "ended before the others: an early return or an error" if is_shutdown else "went there alone"
        fix = f"find out why rank {early[1]} {how}. Look for a test of jax.process_index()."
        return Hypothesis("jax-barrier-timeout", headline, failed, fix, {int(early[1])})
    fix = f"look at what {missing} did meanwhile: slow storage, a crash, or a branch that skips the barrier."
    if is_shutdown:
        rows.append("The other ranks had finished their program and were waiting to shut down.")
        fix = (
            "look for work that only some processes do, such as profiling or saving under a test of "
            "jax.process_index(): a sharded computation needs them all. rankrun scan finds such tests."
        )
    headline = f"{barrier} timed out{count_text}: {missing} never reached it"
    return Hypothesis("jax-barrier-timeout", headline, failed, fix, late, rows)


def _tasks(event: Event) -> set[int]:
    """Returns the task numbers that a message lists. Other processes' lines may come between them."""
    text = event.whole_text.replace("\\n", "\n")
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


def explain_stuck_rendezvous(events: Sequence[Event]) -> Iterator[Hypothesis]:
    """Explains threads that are stuck in one of XLA's in-process rendezvous."""
    if not (stuck := sorted(of_kind(events, "xla-stuck"), key=lambda event: event.weight != "fatal")):
        return
    first = stuck[0]
    name = quote(first.facts.get("name", ""), 100)
    stuck_on = [event for event in stuck if event.weight == first.weight]
    headline = f"an XLA rendezvous was stuck in {who(stuck_on)}"
    headline += f", which aborted{seconds([first])}" if first.weight == "fatal" else " at the end of the log"
    rows = [f"It waited for: {name}"] if name else []
    fix = (
        "one device's thread is held up: take the process's stacks with py-spy before the abort. Try without "
        "custom XLA_FLAGS and fused attention kernels, and compare versions with the last run that worked."
    )
    ranks = ranks_of(stuck_on)  # the late thread is in the process that reports it
    if "leader" in first.text or "clique" in name:
        ranks = set()  # all threads are waiting for another process
        rows.append("The threads wait for NCCL to connect, which needs every process of the job.")
        fix = "check that all processes run the same computation, then the network with NCCL_DEBUG=INFO."
    elif threads := _THREADS.search(first.text):
        came = f"Only {threads[2]} of" if threads[2] else "Not all"
        rows.append(f"{came} {threads[1]} threads, one for each of the process's devices, arrived.")
    yield Hypothesis("xla-rendezvous-stuck", headline, stuck, fix, ranks, rows)


def explain_neuron_waits(events: Sequence[Event]) -> Iterator[Hypothesis]:
    """Explains a timeout in a Neuron collective, or in the bootstrap that connects the ranks."""
    if not (waits := of_kind(events, "neuron-wait")):
        return
    if not any(_BOOTSTRAP.search(event.text) for event in waits):
        fix = (
            "a peer may still be compiling or saving. If it never ends, check that all ranks run the same "
            "graphs with the same shapes, and that each job has its own NEURON_RT_ROOT_COMM_ID."
        )
        headline = f"a Neuron collective was still waiting for a peer{seconds(waits)}"
        yield Hypothesis("neuron-collective-timeout", headline, waits, fix)
        return
    waits.sort(key=lambda event: (not _RANK_COUNT.search(event.text), not _MEMBER.search(event.text)))
    members = [(int(found[1]), int(found[2])) for event in waits if (found := _MEMBER.search(event.text))]
    size = max((size for _, size in members), default=0)
    came = {rank for rank, of in members if of == size}
    headline, rows, missing = f"Neuron's bootstrap timed out{seconds(waits)}", [], set()
    if count_text := _RANK_COUNT.search(waits[0].text):
        headline += (
            f": it heard from {count_text[1] or count_text[3]} of {count_text[2] or count_text[4]} ranks"
        )
    elif members:
        headline += f": these logs show {len(came)} of {size} ranks waiting in it"
    if 0 < len(came) < size:
        absent = set(range(size)) - came
        rows = [f"{name_ranks(came)} waited, but the logs show no such line from {name_ranks(absent)}."]
        missing = absent if len(absent) < len(came) else set()
    fix = (
        "start as many ranks as the world size, all with one NEURON_RT_ROOT_COMM_ID. If an earlier phase had "
        "more NeuronCores, it may have left WORLD_SIZE or NEURON_PJRT_PROCESSES_NUM_DEVICES behind: run each "
        "phase in a fresh process and environment, as rankrun.spawn does."
    )
    yield Hypothesis("neuron-bootstrap-timeout", headline, waits, fix, missing, rows)
