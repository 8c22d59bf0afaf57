"""Tells which rank each process is, and which of the job's ranks are missing from this host."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rankrun.attach.jobs import RANK_VARIABLES, HostProcess, Job
from rankrun.attach.pyspy import RANK_NAMES, SIZE_NAMES, Dump

_RANK_OPTION = re.compile(r" (--(?:(?:global[-_])?rank|process[-_](?:id|index)))[= ]([0-9]{1,6})(?= |$)")
_LOOPBACK = re.compile(r"localhost|127\.[0-9.]+|::1")


@dataclass(frozen=True)
class Numbering:
    """The rank of each of a job's processes. The values of `source` are released in the JSON.

    `note` says where the numbers come from, unless a launcher set them. `local` are the ranks that are known
    to have been started on this host.
    """

    ranks: Sequence[int]
    source: Literal["environment", "variable", "argument", "local-index", "start-order"]
    note: str = ""
    world_size: int | None = None
    local: frozenset[int] = frozenset()

    @property
    def exited(self) -> frozenset[int]:
        return self.local.difference(self.ranks)

    @property
    def elsewhere(self) -> frozenset[int]:
        return frozenset(range(self.world_size or 0)).difference(self.ranks, self.local)


def number_ranks(job: Job, dumps: Sequence[Dump], dump_of: Callable[[HostProcess], Dump]) -> Numbering:
    """Returns the best numbering in which no two processes have the same rank."""
    if numbering := _from_environment(job) or _from_local_ranks(job):
        return numbering
    indexes = _distinct([dump.spawn.get("i") for dump in dumps])
    numbering = next(_from_the_script(job, dumps, indexes))
    if indexes and len(offsets := {r - i for r, i in zip(numbering.ranks, indexes, strict=True)}) == 1:
        first, count = offsets.pop(), dump_of(job.launcher).spawn.get("nprocs", max(indexes) + 1)
        return replace(numbering, local=frozenset(range(max(first, 0), first + count)))
    return numbering


def _from_environment(job: Job) -> Numbering | None:
    for name, size_name in RANK_VARIABLES.items():
        ranks = _distinct([each.position.get(name) for each in job.ranks])
        if ranks and not _may_be_inherited(job):
            size = job.ranks[0].number(size_name)
            local = frozenset(rank for each in job.ranks for rank in _started_with(each, name, size or 0))
            return Numbering(ranks, "environment", "", size, local)
    return None


def _may_be_inherited(job: Job) -> bool:
    """Whether the only rank left was spawned by a process that had those variables."""
    only, *others = job.ranks
    return not others and not only.has_own_position and "multiprocessing." in only.program


def _started_with(process: HostProcess, name: str, world_size: int) -> range:
    """Returns the ranks that a process's launcher started on this host, as far as its variables tell."""
    if name == "RANK":
        count, index = (
            process.number("LOCAL_WORLD_SIZE") or process.number("LOCAL_SIZE"),
            process.number("LOCAL_RANK"),
        )
        if count and index is not None:
            first = process.position[name] - index
            return range(max(first, 0), first + count)
    is_one_host = {
        "RANK": bool(_LOOPBACK.fullmatch(process.variable("MASTER_ADDR"))),
        "OMPI_COMM_WORLD_RANK": process.number("OMPI_COMM_WORLD_LOCAL_SIZE") == world_size,
        "PMI_RANK": process.number("MPI_LOCALNRANKS") == world_size,
        "SLURM_PROCID": process.number("SLURM_STEP_NUM_NODES") == 1,
    }
    return range(world_size if is_one_host.get(name) else 0)


def _from_local_ranks(job: Job) -> Numbering | None:
    """Numbers Lightning's ranks, which have only a local and a node rank, and the first of them neither."""
    if not (indexes := _distinct([0 if each.copies else each.number("LOCAL_RANK") for each in job.ranks])):
        return None
    node, size = job.ranks[-1].number("NODE_RANK"), job.ranks[-1].number("WORLD_SIZE")
    count = max(indexes) + 1
    if node is None or not size or (node and size % count):
        note = "The numbers are local ranks, because the global ones cannot be seen from outside."
        return None if len(indexes) == 1 else Numbering(indexes, "local-index", note)
    first = node * count
    local = frozenset(range(first, first + count))
    return Numbering([first + index for index in indexes], "environment", "", size, local)


def _from_the_script(job: Job, dumps: Sequence[Dump], indexes: list[int] | None) -> Iterator[Numbering]:
    """Yields the numberings of ranks that no launcher has numbered, the most trustworthy first."""
    sizes = {value for dump in dumps for (_, name), value in dump.numbers.items() if name in SIZE_NAMES}
    size = sizes.pop() if len(sizes) == 1 else None
    keys = [key for key in dumps[0].numbers if key[1] in RANK_NAMES]
    for key in sorted(keys, key=lambda key: (key[0] != "init_process_group", RANK_NAMES.index(key[1]))):
        if ranks := _distinct([dump.numbers.get(key) for dump in dumps]):
            note = f"The ranks are numbered by the variable `{key[1]}` in {key[0]}()."
            yield Numbering(ranks, "variable", note, size)
    options = [_RANK_OPTION.search(" ".join(each.argv)) for each in job.ranks]
    if options[0] and (ranks := _distinct([int(each[2]) if each else None for each in options])):
        yield Numbering(ranks, "argument", f"The ranks are numbered by their option {options[0][1]}.", size)
    for position, words in enumerate(zip(*(each.argv for each in job.ranks), strict=False)):
        if len(words) > 1 and set(words) == set(map(str, range(len(words)))):
            note = (
                f"The ranks are numbered by word {position + 1} of their command lines, which counts from 0."
            )
            yield Numbering(list(map(int, words)), "argument", note, size)
    if indexes:
        note = (
            "The numbers are those of mp.spawn, which are the global ranks only if the script uses them so."
        )
        yield Numbering(indexes, "local-index", note)
    pids = ", ".join(f"{number} is pid {each.pid}" for number, each in enumerate(job.ranks))
    note = f"The true ranks cannot be seen from outside, so the numbers are only the order of start: {pids}."
    if len(job.ranks) == 1:
        note = (
            f"Process {job.ranks[0].pid} shows no rank, so it is called rank 0 here. If it is a launcher, "
            "its ranks have not started or have ended."
        )
    yield Numbering(range(len(job.ranks)), "start-order", note)


def _distinct(numbers: Sequence[int | None]) -> list[int] | None:
    """Returns the numbers if every process has one of its own."""
    known = [number for number in numbers if number is not None]
    return known if len(set(known)) == len(numbers) else None
