import asyncio
from types import SimpleNamespace

from rankrun.checks.symmetry.check import check_topics
from rankrun.protocol import symmetry_messages as m
from rankrun_preflight.ranksets import Node


class Member:
    def __init__(self, rank):
        self.node = Node(f"gpu{rank:04}", rank, rank, 1)
        self.arrival = SimpleNamespace(role="default", arguments=())
        self.entries = {f"XLA_FLAGS --xla_{n}": str(rank == 700) for n in range(50)}


class Pool:
    def __init__(self):
        self.members = [Member(rank) for rank in range(1024)]
        self.elaborated = 0

    async def ask_all(self, request, kind):
        return await self.ask(dict.fromkeys(self.members, request), kind)

    async def ask(self, requests, kind):
        self.elaborated += len(requests) * (kind is m.Elaboration)
        replies = {
            m.Description: lambda member: m.Description({"compiler flags": str(member.entries)}, {}),
            m.Elaboration: lambda member: m.Elaboration({"compiler flags": member.entries}),
            m.ClockRead: lambda member: m.ClockRead(0.0),
        }
        return {member: replies[kind](member) for member in requests}


def test_one_host_of_each_group_gives_details_and_the_finding_fits_a_screen():
    pool = Pool()
    (finding,) = [finding for result in asyncio.run(check_topics(pool, ())) for finding in result.findings]
    assert (finding.hosts, pool.elaborated) == (("gpu0700",), 2)
    assert len(finding.render().splitlines()) < 20
