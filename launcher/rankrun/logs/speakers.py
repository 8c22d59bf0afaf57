"""Who wrote a line, as its prefixes and its file's name tell."""

import os
import re
from typing import NamedTuple


class Speaker(NamedTuple):
    """`task` is srun's or a file's number: a rank, unless a launcher runs within it."""

    source: str
    rank: int | None = None
    local: int | None = None
    task: int | None = None
    host: str = ""
    pid: str = ""


_PREFIX = re.compile(
    r" ?\[rank ?(?P<rank>\d{1,6})\]:?(?: |(?<=:)|$)"
    r"|\[(?:default|trainer|worker)_?(?P<local>\d{1,4})\]:"
    r"| {0,5}(?P<task>\d{1,5}):(?: |$)"
    r"|\[\d{1,9},(?P<mpi>\d{1,6})\](?:<std(?:out|err)>:| ?:) ?"
    r"|\((?:[\w.:<>-]{1,80} ){0,2}pid=(?P<pid>\d{1,9})(?:, ip=(?P<ip>[\w.:-]{1,60}))?\)(?: |$)"
    r"|\[pod/(?P<pod>[\w.-]{1,253})/[\w.-]{1,63}\](?: |$)"
    r"|(?:[A-Z]{4,9} )?\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?\]?"
    r"(?: std(?:out|err) [FP])?(?:[ \t]|$)"
    r"|\[resource\.labels\.[^\]]{1,200}\] "
    r"|(?P<service>[a-z][\w.-]{0,60}\d) +\|(?: |$)"
    r"|(?P<host>(?!(?:step|epoch|iter|rank|python|layer|cuda|gpu\d:))[a-z][a-z0-9.-]{0,60}\d|\d{1,3}"
    r"(?:\.\d{1,3}){3}):(?: |$)"
)
_MOST_PREFIXES = 6
_RANK_IN_TEXT = re.compile(r"(?i)(?<!local )(?<!from )(?<![\w-])(?:global_)?rank[ =:_]{0,2}(\d{1,6})\b(?!-)")
_ELASTIC_FOLDER = re.compile(r"(.*)/attempt_\d+/(\d{1,4})/[^/]+")
_LOCAL_NAME = re.compile(r"(?i)local[-_]?rank[-_.=]?(\d{1,4})(?!\d)")
_RANK_NAME = re.compile(
    r"(?i)(?<![a-z])(?<!node[-_])(?<!lora[-_])(?:rank|proc(?:ess)?|task|workerlog)[-_.=]?(\d{1,6})(?!\d)"
)
_WORKER_NAME = re.compile(r"(?i)(?<![a-z])(?:worker|w)[-_]?(\d{1,5})(?!\d)")
_HOST_NAME = re.compile(
    r"(?<![a-z0-9])(?:ip(?:-\d{1,3}){4}|t1v-n-\w+-w-\d+|(?:[gt]pu-)?(?:node|host|gpu|worker|w|dgx|trn|nid)"
    r"[-_]?\d+)(?![a-z0-9])"
)


def speaker_of_file(path: str, one_of_several: bool) -> Speaker:
    if elastic := _ELASTIC_FOLDER.fullmatch(os.path.abspath(path)):
        return Speaker(elastic[1], local=int(elastic[2]))
    name, folder = os.path.basename(path), os.path.basename(os.path.dirname(path))
    # A job's standard output and error are one source.
    source = re.sub(r"[._-]?(?:std)?(?:out|err)(?:\.log|\.txt)?(?:\.(?:gz|bz2|xz))?$", "", path)
    if local := _LOCAL_NAME.search(name):
        return Speaker(path.replace(local[0], ""), local=int(local[1]))
    stem = name.partition(".")[0]
    named = _HOST_NAME.search(stem) or _HOST_NAME.search(folder)
    host = named[0] if named and one_of_several else ""
    numbered = _RANK_NAME.search(name) or _RANK_NAME.fullmatch(folder)
    if not numbered and one_of_several:
        numbered = _WORKER_NAME.search(name) or re.fullmatch(r"(\d{1,3})", stem)
    return Speaker(source, task=int(numbered[1]) if numbered else None, host=host)


def split_prefixes(line: str, speaker: Speaker) -> tuple[Speaker, str]:
    """The speaker with all that the prefixes add, and the line without them."""
    position, ranked = 0, False
    for _ in range(_MOST_PREFIXES):
        if not (match := _PREFIX.match(line, position)):
            break
        position = match.end()
        source, rank, local, task, host, pid = speaker
        match match.lastgroup:
            case "rank":
                # With `--tee --role rank` the outer of two is a local rank.
                local, rank, ranked = rank if ranked else local, int(match["rank"]), True
            case "local":
                local = int(match["local"])
            case "task" | "mpi" as name if not ranked:
                task = int(match[name])
            case "pid" | "ip":
                pid, host = match["pid"], match["ip"] or host
            case "pod" | "service" | "host" as name if not ranked:
                host = match[name]
        speaker = Speaker(source, rank, local, task, host, pid)
    return speaker, line[position:]


def with_rank_in(lead: str, speaker: Speaker) -> Speaker:
    """For the words that stand before a message, where loggers put "[Rank 3]" or "rank=3"."""
    if speaker.rank is None and (named := _RANK_IN_TEXT.search(lead)):
        return speaker._replace(rank=int(named[1]))
    return speaker
