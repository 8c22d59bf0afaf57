import asyncio
from types import SimpleNamespace

from rankrun.checks import symmetry
from rankrun_preflight.ranksets import Node


class Member:
    def __init__(self, rank):
        self.node = Node(f"gpu{rank:04}", rank, rank, 1)
        self.info = SimpleNamespace(role="default", arguments=())
        self.entries = {f"XLA_FLAGS --xla_{n}": str(rank == 700) for n in range(50)}


class Job:
    def __init__(self):
        self.members = [Member(rank) for rank in range(1024)]
        self.asked_for_details = 0

    async def ask_all(self, request, kind):
        return await self.ask(dict.fromkeys(self.members, request), kind)

    async def ask(self, requests, kind):
        if kind is symmetry.Details:
            self.asked_for_details += len(requests)
        replies = {
            symmetry.Digests: lambda member: symmetry.Digests({"compiler flags": str(member.entries)}, {}),
            symmetry.Details: lambda member: symmetry.Details({"compiler flags": member.entries}),
            symmetry.ClockRead: lambda member: symmetry.ClockRead(0.0),
        }
        return {member: replies[kind](member) for member in requests}


def test_one_host_of_each_group_gives_details_and_the_finding_fits_a_screen():
    job = Job()
    results = asyncio.run(symmetry.compare_topics(job, ()))
    (finding,) = [finding for result in results for finding in result.findings]
    assert (finding.hosts, job.asked_for_details) == (("gpu0700",), 2)
    assert len(finding.render().splitlines()) < 20
