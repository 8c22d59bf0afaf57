"""Which ranks and hosts the logs know of, and so whose each clue is."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from rankrun.logs.clues import Clue
from rankrun.logs.speakers import Speaker, with_rank_in

_MAX_SPEAKERS = 200_000
_MAX_WORLD = 1 << 18
_WORLD = re.compile(
    r"(?<![\w-])(?:world[_ ]size|WORLD_SIZE|World [Ss]ize)['\"]?(?: ?[:=] ?| \.{3,60} | )['\"]?(\d{1,6})\b"
)
_NCCL_RANK = re.compile(
    r"([\w.-]{1,80}):\d{1,9}:\d{1,9} \[\d{1,3}\] NCCL INFO .{0,80}?rank (\d{1,6}) n[rR]anks (\d{1,6})"
)
_GLOO_RANK = re.compile(r"\[Gloo\] Rank (\d{1,6}) is connected to (\d{1,6}) peer")
_SIGNED = re.compile(r"(?i)^rank \d|[\[(] ?rank[ =:]?\d")  # as "rank: 64" in an adapter's settings is not
_STOPPED = re.compile(r"Sending process (\d{1,9}) closing signal|Unable to shutdown process (\d{1,9})")

_Node = tuple[str, int | None]


class Roster:
    def __init__(self, several_files: bool) -> None:
        self.stated_size = 0
        self.stopped_pids: set[str] = set()  # those that torchrun itself ended
        self.heard: set[int] = set()
        self.hosts: dict[int, str] = {}
        self._several_files = several_files
        self._lines: Counter[Speaker] = Counter()
        self._nccl_size = 0
        self._launchers: set[str] = set()
        self._stopping = self._least_size = 0

    @property
    def everyone(self) -> set[int]:
        """The ranks that are known to exist. There may be more, unless the size was stated."""
        size = max(self.stated_size, self._least_size, max(self.heard, default=-1) + 1)
        return set(range(min(size, _MAX_WORLD)))

    def hear(self, speaker: Speaker, text: str) -> None:
        self._count(speaker)
        if "ank" in text or "ANK" in text:
            self._hear_of_ranks(speaker, text)
        if ("orld" in text or "WORLD" in text) and (world := _WORLD.search(text)):
            self.stated_size = max(self.stated_size, int(world[1]))
        if "elastic" in text or "torch.distributed.run" in text or "distributed/run.py" in text:
            self._launchers.add(speaker.source)
        if "process " in text and (stopped := _STOPPED.search(text)):
            self._stopping += stopped[1] is not None and stopped[1] not in self.stopped_pids
            self.stopped_pids.add(stopped[1] or stopped[2])
        elif "failed (exitcode" in text:
            self._least_size, self._stopping = max(self._least_size, self._stopping + 1), 0

    def _count(self, speaker: Speaker) -> None:
        if len(self._lines) < _MAX_SPEAKERS:
            self._lines[speaker] += 1

    def _hear_of_ranks(self, speaker: Speaker, text: str) -> None:
        if "NCCL INFO" in text and (nccl := _NCCL_RANK.search(text)):
            size = int(nccl[3])
            # A smaller group numbers its members anew.
            if size > self._nccl_size:
                self._nccl_size, self.hosts = size, {}
            if size == self._nccl_size:
                self.hosts[int(nccl[2])] = nccl[1]
                self._least_size = max(self._least_size, size)
        elif gloo := _GLOO_RANK.search(text):
            self._least_size = max(self._least_size, int(gloo[2]) + 1)
            if speaker.rank is None:
                self._count(speaker._replace(rank=int(gloo[1])))
        elif speaker.rank is None and _SIGNED.search(text[:60]):
            self._count(with_rank_in(text[:60], speaker))

    def identify(self, clues: Sequence[Clue]) -> None:
        """Gives each clue its rank and host, where the logs settle them."""
        rank_of = _Numbering(self._lines, self._launchers, self._several_files).rank_of
        self.heard = set(self.hosts)
        task_hosts = {s.task: s.host for s in self._lines if s.host and s.task is not None}
        for speaker in self._believed():
            if (rank := rank_of(speaker)) is not None:
                self.heard.add(rank)
                if speaker.host or speaker.task in task_hosts:
                    host = speaker.host or task_hosts[speaker.task or 0]
                    # torchrun's own word outranks a file's name.
                    if speaker.rank is not None and speaker.local is not None:
                        self.hosts[rank] = host
                    self.hosts.setdefault(rank, host)
        for clue in clues:
            clue.rank = rank_of(clue.speaker)
            known_host = self.hosts.get(clue.rank, "") if clue.rank is not None else ""
            clue.host = known_host or clue.speaker.host
            if clue.rank is not None:
                self.heard.add(clue.rank)
            self._least_size = max(self._least_size, _group_size(clue))

    def hosts_of(self, ranks: Iterable[int]) -> set[str]:
        return {self.hosts[rank] for rank in ranks if rank in self.hosts}

    def _believed(self) -> list[Speaker]:
        """Without those that are only the numbers of a printed list, which look like srun's labels."""
        balance: Counter[str] = Counter()
        for speaker, count in self._lines.items():
            balance[speaker.source] += count if speaker.task is not None else -count
        return [
            s for s in self._lines if s.task is None or s.rank is not None or s.host or balance[s.source] > 0
        ]


class _Numbering:
    """Which rank a speaker is, by what else the logs say of its node or its process."""

    def __init__(
        self, speakers: Collection[Speaker], launchers: Collection[str], several_files: bool
    ) -> None:
        self._launchers, self._several_files = launchers, several_files
        self._nodes = {_node(speaker) for speaker in speakers if speaker.local is not None}
        self._first_ranks: dict[_Node, set[int]] = defaultdict(set)
        self._by_process: dict[Speaker, set[int]] = defaultdict(set)
        for speaker in speakers:
            if speaker.rank is not None:
                self._by_process[speaker._replace(rank=None)].add(speaker.rank)
                if speaker.local is not None:
                    self._first_ranks[_node(speaker)].add(speaker.rank - speaker.local)
        self._tasks_are_ranks = not (self._nodes or launchers) and all(
            ranks == {process.task} for process, ranks in self._by_process.items() if process.task is not None
        )

    def rank_of(self, speaker: Speaker) -> int | None:
        if speaker.rank is not None:
            return speaker.rank
        if speaker.local is not None:
            firsts = self._first_ranks.get(_node(speaker)) or ({0} if len(self._nodes) == 1 else set())
            return speaker.local + min(firsts) if len(firsts) == 1 and min(firsts) >= 0 else None
        if speaker.task is not None and self._tasks_are_ranks:
            return speaker.task
        is_one_process = speaker.pid or (self._several_files and speaker.source not in self._launchers)
        ranks = self._by_process.get(speaker, set())
        return min(ranks) if is_one_process and len(ranks) == 1 else None


def _node(speaker: Speaker) -> _Node:
    return speaker.source, speaker.task


def _group_size(clue: Clue) -> int:
    """What a message says of the number of ranks."""
    facts = clue.facts
    if facts.get("op") in ("_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE") and "out" in facts:
        small, large = sorted((int(facts["numel"]), int(facts["out"])))
        return large // small if small and large % small == 0 and large // small < _MAX_WORLD else 0
    return int(facts.get("of") or facts.get("size") or 0)
