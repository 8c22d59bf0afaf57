"""Starting the launchers of a Ray job, with coroutines in place of the calls to Ray's actors."""

import asyncio

import pytest

from rankrun.platforms.ray.cluster import Reservation
from rankrun.platforms.ray.placement import Node, Refusal, Request


def test_a_worker_that_cannot_start_is_named_with_the_end_of_its_error():
    async def start(host):
        if host == "b":
            raise RuntimeError("a frame of Ray's\n" * 50 + "cannot build the runtime environment")

    nodes = [Node(host, {"CPU": 1}) for host in "abc"]
    with pytest.raises(Refusal) as raised:
        asyncio.run(Reservation(Request(3), print)._await_all(nodes, [start(node.host) for node in nodes]))
    finding = raised.value.finding
    assert (finding.code, finding.hosts) == ("ray-start-failed", ("b",))
    assert finding.message.endswith("cannot build the runtime environment")
    assert len(finding.message.splitlines()) < 10
