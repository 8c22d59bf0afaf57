"""Whom the coordinator's server turns away, over real connections on loopback."""

import asyncio
import contextlib
import socket
from dataclasses import replace

from rankrun.config.planning import make_plan
from rankrun.config.settings import Settings
from rankrun.protocol.connection import Connection
from rankrun.protocol.messages import PROTOCOL, NodeInfo, Verdict
from rankrun.protocol.pool import AgentPool
from rankrun.protocol.server import ControlServer, authenticate

JOB = "ours"
NODE = NodeInfo(
    host="a",
    pid=1,
    is_coordinator=False,
    node_rank=None,
    nnodes=2,
    nproc=1,
    role="default",
    local_addr="",
    rendezvous_host="127.0.0.1",
    join_seconds_left=60.0,
    target="true",
    arguments=(),
    script="no Python script",
    runtime="none",
    accelerated=False,
    why_no_probe="",
    layout=None,
    flags={},
    hash_seed="",
    check_only=False,
    skip=(),
    strict=False,
    max_restarts=0,
    watch=False,
    hang_timeout=None,
    wants_status_views=False,
)


@contextlib.asynccontextmanager
async def coordinator():
    """Yields a server's pool of agents, and a function that opens a connection to that server."""
    plan = make_plan(Settings({"no_python": ["true"], "rdzv_id": [JOB]}, {}), ["true"], check_only=False)
    pool, listener = AgentPool(), socket.create_server(("127.0.0.1", 0))
    server = ControlServer(listener, plan, pool)
    with contextlib.ExitStack() as links:

        async def connect():
            link = Connection(*await asyncio.open_connection(*listener.getsockname()))
            return links.enter_context(contextlib.closing(link))

        yield pool, connect
    await server.close()
    await pool.close()
    for member in pool.members:
        member.link.close()


def test_a_launcher_of_another_job_is_turned_away_and_one_of_ours_is_not():
    async def scenario():
        async with coordinator() as (_, connect):
            return [await authenticate(await connect(), job, None) for job in ("theirs", JOB)]

    theirs, ours = asyncio.run(scenario())
    assert (theirs.code, ours) == ("other-job", None)


def test_a_launcher_with_another_protocol_is_told_both_versions():
    async def scenario():
        async with coordinator() as (_, connect):
            link = await connect()
            send = link.send

            def send_as_the_previous_release(request):
                send(replace(request, protocol=PROTOCOL - 1))

            link.send = send_as_the_previous_release
            return await authenticate(link, JOB, None)

    refusal = asyncio.run(scenario())
    assert (refusal.code, refusal.severity) == ("protocol-differs", "error")
    assert f"protocol {PROTOCOL - 1}, and the coordinator's speaks {PROTOCOL}" in refusal.message


def test_a_node_that_comes_after_the_job_is_complete_is_refused():
    async def scenario():
        async with coordinator() as (pool, connect):

            async def join(host):
                link = await connect()
                assert await authenticate(link, JOB, None) is None
                link.send(replace(NODE, host=host))
                return link

            await join("a")
            await join("b")
            while len(pool.members) < 2:
                await asyncio.sleep(0.01)
            pool.is_formed = True
            verdict = await (await join("c")).expect(Verdict, 60)
            return verdict.report.ending, [member.info.host for member in pool.members]

    ending, members = asyncio.run(asyncio.wait_for(scenario(), 60))
    assert (ending.exit_code, sorted(members)) == (78, ["a", "b"])
    assert [(finding.code, finding.hosts) for finding in ending.findings] == [("host-extra", ("c",))]
