"""What does not belong to the job changes nothing, on the control port or in the mesh test."""

import asyncio
import contextlib
import socket

import pytest

from harness import eventually
from harness.launching import free_port
from rankrun.checks.reachability import mesh_agent
from rankrun.protocol.connection import encode
from rankrun.protocol.mesh_messages import Target
from rankrun.protocol.messages import PROTOCOL, AuthRequest, Interrupt

NOISE = [
    b"",
    b"GET / HTTP/1.1\r\n\r\n",
    b"\0\0\0\x04\xff\xfe\xfd\xfc",
    b"\0\0\0\x09{",
    (1 << 20).to_bytes(4, "big") + bytes(1 << 20),
    encode(Interrupt(15)),
    encode(AuthRequest(PROTOCOL, "another job", "", "")),
]


def test_strangers_on_the_control_port_change_nothing(lab):
    lab.script("print('ran')")
    port = free_port()
    meeting = f"--nnodes 2 --master-port {port}"
    first = lab.start(f"{meeting} --node-rank 0 job.py")

    def connect():
        with contextlib.suppress(OSError):
            return socket.create_connection(("127.0.0.1", port))

    with contextlib.ExitStack() as strangers:
        for noise in NOISE:
            stranger = strangers.enter_context(eventually(connect))
            with contextlib.suppress(OSError):
                stranger.sendall(noise)
        for node in (lab.start(f"{meeting} --node-rank 1 job.py"), first):
            assert (node.ends().out, node.report["findings"]) == ("ran\n", [])
            assert "Traceback" not in node.err


def dial(serve):
    async def meet():
        async with await asyncio.start_server(serve, "127.0.0.1") as server:
            target = Target(1, "192.0.2.1", server.sockets[0].getsockname()[1], False)
            object.__setattr__(target, "address", "127.0.0.1")  # no message may name loopback
            return await mesh_agent.dial(0, target, "ours", 0.5)

    return asyncio.run(meet()).outcome


def test_the_mesh_test_sends_a_stranger_nothing():
    heard = []

    async def stranger(reader, writer):
        writer.write(mesh_agent._password("theirs", "listener"))
        with contextlib.closing(writer), contextlib.suppress(OSError):
            heard.append(await reader.read())

    assert (dial(stranger), any(heard)) == ("unsure", False)


def test_the_mesh_listener_takes_only_its_own_job():
    async def visit(password):
        async with await asyncio.start_server(
            lambda *ends: mesh_agent.answer(*ends, "ours"), "127.0.0.1"
        ) as at:
            reader, writer = await asyncio.open_connection(*at.sockets[0].getsockname())
            with contextlib.closing(writer):
                await reader.readexactly(32)
                writer.write(mesh_agent._password(password, "dialler"))
                return await reader.read(1)

    assert [asyncio.run(visit(nonce)) for nonce in ("ours", "theirs")] == [b".", b""]


@pytest.mark.parametrize("greets", [False, True], ids=["at once", "before the payload"])
def test_a_listener_that_freezes_is_not_taken_for_a_broken_network(greets):
    async def frozen(reader, writer):
        with contextlib.closing(writer):
            writer.transport.pause_reading()
            if greets:
                writer.write(mesh_agent._password("ours", "listener") + b".")
            await asyncio.sleep(30)

    assert dial(frozen) == "unsure"


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "example.invalid"])
def test_an_agent_is_never_sent_to_a_name_or_to_its_own_loopback(address):
    with pytest.raises(ValueError, match="address"):
        Target(0, address, 80, False)
