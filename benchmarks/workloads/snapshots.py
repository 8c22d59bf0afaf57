"""One detailed poll of the watch over made-up snapshots, from the agents' bytes to the finding's text.

Each rank is in three groups: the world, its host, and one that strides across all hosts.
"""

import gc
import json
import resource
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import psutil

from rankrun.cli.main import OBJECTS_BETWEEN_COLLECTIONS
from rankrun.core.snapshots import (
    Call,
    CallHistory,
    CallRecord,
    Group,
    NodeSnapshot,
    ProcessSnapshot,
    RankClaim,
    SourceExcerpt,
    Wait,
    format_members,
)
from rankrun.diagnose.proofs import prove
from rankrun.diagnose.status_view import build_status_view
from rankrun.diagnose.straggler import explain_straggler, find_straggler
from rankrun.protocol.connection import encode, parse
from rankrun.protocol.watch_messages import PollReply, pack
from rankrun.watch.poller import Poller
from rankrun_preflight.ranksets import Node

case, hosts, nproc = sys.argv[1], *map(int, sys.argv[2:])
size = hosts * nproc
AT_FAULT, STEPS, KEPT = size // 2 + 3, 90_000, 8
WORLD = f"torch 29500 {size} #0"
SITES = [f"/home/user/project/train.py:{line}" for line in (88, 140, 212, 91, 95, 99)]
LIBRARY = "/opt/venv/lib/python3.12/site-packages/torch"
STACK = (*(f"{LIBRARY}/nn/modules/module.py:{1700 + n}:_call_impl" for n in range(12)),)
STACK += tuple(f"{site}:main" for site in SITES[:3])
EXPECTED = {
    "skipped": ("collective-skipped", (AT_FAULT,)),
    "mismatch": ("collective-mismatch", (AT_FAULT,)),
    "cycle": ("collective-cycle", (AT_FAULT,)),
    "ring": ("collective-cycle", tuple(range(size))),
    "delay": ("ranks-waiting", (AT_FAULT,)),
    "strides": ("ranks-waiting", tuple(range(nproc))),
    "pipeline": ("ranks-waiting", (size - 1,)),
}


def call(operation, site):
    return Call(operation, operation, "float32 4096", "", "float32[4096]", (site, *SITES[1:3]), operation)


CALLS = (call("all_reduce", SITES[0]), call("all_gather", SITES[3]), call("reduce_scatter", SITES[4]))
EVERYONE = format_members(range(size))
STRIDES = [format_members(range(local, size, nproc)) for local in range(nproc)]


def snapshot(rank, keys):
    """All have issued STEPS calls in each group, and then one more in the world, unless they are at fault."""
    recent = [
        CallRecord(keys[n % 3], STEPS - KEPT + 1 + n // 3, n % 3, rank + n / 7) for n in range(3 * KEPT)
    ]
    histories = {
        key: CallHistory(STEPS, STEPS - KEPT + 1, (index,) * KEPT) for index, key in enumerate(keys[:3])
    }
    seen = ProcessSnapshot(
        rank, rank, claims=(RankClaim(WORLD, size, rank, True, "joined"),), calls=CALLS, histories=histories
    )
    seen = replace(seen, recent=tuple(recent), stack=STACK, site=tuple(SITES[:3]))
    key, index = keys[0], 0
    if case in ("pipeline", "ring"):
        return receiving(seen, *keys[3:]) if (case, rank) != ("pipeline", size - 1) else seen
    if rank == AT_FAULT and case in ("skipped", "delay"):
        return replace(seen, condition="ended" if case == "skipped" else "running")
    if case == "strides" and rank < nproc:
        return seen
    if case == "strides" or (rank == AT_FAULT and case == "cycle"):
        key, index = keys[2], 2
    if rank == AT_FAULT and case == "mismatch":
        seen, index = replace(seen, calls=(*CALLS, call("broadcast", SITES[5]))), 3
    histories[key] = CallHistory(STEPS + 1, histories[key].first, (*histories[key].calls, index))
    wait = Wait(key, STEPS + 1, STEPS + 1, "certain", True, 0.0)
    return replace(seen, recent=(*recent[1:], CallRecord(key, STEPS + 1, index, 0.0)), waits=(wait,))


def receiving(seen, key):
    histories = {**seen.histories, key: CallHistory(1, 1, (3,))}
    calls = (*CALLS, replace(call("recv", SITES[5]), family="transfer"))
    return replace(seen, calls=calls, histories=histories, waits=(Wait(key, 1, 1, "certain", True, 0.0),))


def poll_reply(node):
    groups, snapshots = {}, []
    for local, rank in enumerate(node.ranks):
        members = (EVERYONE, format_members(node.ranks), STRIDES[local])
        keys = [f"{WORLD}/{name}/1c291ca3" for name in (0, 1 + nproc + node.node_rank, 1 + local)]
        groups |= {key: Group(WORLD, text, "host") for key, text in zip(keys, members, strict=True)}
        if case in ("pipeline", "ring"):
            keys.append(f"{WORLD}/0>{rank}#0/1c291ca3")
            groups[keys[-1]] = Group(WORLD, format_members([rank, (rank + 1) % size]), "channel")
        snapshots.append(snapshot(rank, keys))
    excerpts = dict.fromkeys(SITES, SourceExcerpt("dist.all_reduce(gradients)"))
    ended = tuple(each.rank for each in snapshots if each.condition == "ended")
    node_snapshot = NodeSnapshot(node.host, tuple(snapshots), groups, excerpts, ended)
    return PollReply(0, 20.0, {}, True, pack(node_snapshot))


class Member(SimpleNamespace):
    __hash__ = object.__hash__


def main():
    nodes = [Node(f"gpu{n:04}", n, n * nproc, nproc) for n in range(hosts)]
    received = {Member(node=node, lost=""): encode(poll_reply(node))[4:] for node in nodes}
    poller = Poller(list(received))
    began, cpu, memory = time.monotonic(), time.process_time(), psutil.Process().memory_info().rss
    for member, body in received.items():
        poller.hear(member, parse(body))
    read = time.process_time()
    wait_graph = poller.wait_graph()
    proof = prove(wait_graph, {})
    straggler = find_straggler(wait_graph)
    finding = proof.finding if proof else explain_straggler(wait_graph, straggler, straggler.seconds, False)
    build_status_view(wait_graph, 0.0, frozenset(finding.ranks), proof.steps if proof else (), "", {})
    text = finding.render()
    figures = {
        "wall time, s": time.monotonic() - began,
        "CPU time to read the snapshots, s": read - cpu,
        "CPU time to judge them, s": time.process_time() - read,
        "added memory, MiB": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - memory) / 2**20,
        "coordinator's traffic, MiB": sum(map(len, received.values())) / 2**20,
        "lines": len(text.splitlines()),
    }
    assert (finding.code, finding.ranks) == EXPECTED[case], text
    print(text, json.dumps(figures), sep="\n")


gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)  # as in a launcher
main()
