"""One connection of the mesh test, with a peer that is not what it should be."""

import asyncio
import contextlib

import pytest

from rankrun.checks import mesh
from rankrun.checks.mesh import Target


def dial(serve):
    async def meet():
        async with await asyncio.start_server(serve, "127.0.0.1") as server:
            target = Target(1, "192.0.2.1", server.sockets[0].getsockname()[1], False)
            object.__setattr__(target, "address", "127.0.0.1")  # no message may name loopback
            return await mesh.dial(0, target, "ours", 0.5)

    return asyncio.run(meet()).outcome


def test_the_mesh_test_sends_nothing_to_another_service():
    received = []

    async def other_service(reader, writer):
        writer.write(mesh._password("theirs", "listener"))
        with contextlib.closing(writer), contextlib.suppress(OSError):
            received.append(await reader.read())

    assert (dial(other_service), any(received)) == ("unsure", False)


def test_the_mesh_listener_accepts_only_its_own_job():
    async def visit(password):
        async with await asyncio.start_server(lambda *ends: mesh.serve(*ends, "ours"), "127.0.0.1") as at:
            reader, writer = await asyncio.open_connection(*at.sockets[0].getsockname())
            with contextlib.closing(writer):
                await reader.readexactly(32)
                writer.write(mesh._password(password, "dialler"))
                return await reader.read(1)

    assert [asyncio.run(visit(nonce)) for nonce in ("ours", "theirs")] == [b".", b""]


@pytest.mark.parametrize("greets", [False, True], ids=["at once", "before the payload"])
def test_a_listener_that_freezes_is_not_taken_for_a_broken_network(greets):
    async def frozen(reader, writer):
        with contextlib.closing(writer):
            writer.transport.pause_reading()
            if greets:
                writer.write(mesh._password("ours", "listener") + b".")
            await asyncio.sleep(30)

    assert dial(frozen) == "unsure"


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "example.invalid"])
def test_an_agent_is_never_sent_to_a_name_or_to_its_own_loopback(address):
    with pytest.raises(ValueError, match="address"):
        Target(0, address, 80, False)
