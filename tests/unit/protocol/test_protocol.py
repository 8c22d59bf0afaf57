import asyncio
import contextlib
import json
import typing
from dataclasses import is_dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun.checks import mesh, reachability, symmetry
from rankrun.core.codec import decode
from rankrun.core.rank_state import RaisedException, RankState
from rankrun.protocol import messages
from rankrun.protocol.connection import Connection, ControlConnectionError, encode

CHECK_MESSAGES = [
    kind
    for module in (mesh, reachability, symmetry)
    for kind in vars(module).values()
    if is_dataclass(kind) and kind.__module__ == module.__name__ and kind is not mesh.MeshResult
]
KINDS = [*typing.get_args(messages.Message), *CHECK_MESSAGES, mesh.MeshEndpoint, reachability.ProbeState]
FIELDS = sorted({name for kind in KINDS for name in typing.get_type_hints(kind)})
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=4),
    max_leaves=8,
)


def received(data):
    async def receive():
        sender, receiver = await Connection.pair()
        sender._writer.write(data)
        sender.close()
        with contextlib.closing(receiver):
            return await receiver.receive()

    return asyncio.run(receive())


@given(st.integers(0, 9999), st.text(), st.none() | st.builds(RaisedException, st.text(), st.text()))
def test_a_message_arrives_as_it_was_sent(rank, words, raised):
    message = messages.RankUpdate(RankState(rank, "a", raised=raised, stderr_tail=words))
    assert received(encode(message)) == message


@given(st.sampled_from(KINDS), JSON)
def test_any_json_gives_the_right_type_or_a_value_error(kind, document):
    with contextlib.suppress(ValueError):
        assert type(decode(kind, document)) is kind


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (b"[" * 50_000, "malformed"),
        (b'{"kind": "Notice", "body": {"text": 1}}', "malformed"),
        (b'{"kind": "os.system", "body": {}}', "malformed"),
        (b'{"kind": "Interrupt", "body": {"signum": 900}}', "malformed"),
    ],
    ids=["nested", "type", "kind", "range"],
)
def test_a_malformed_message(body, complaint):
    with pytest.raises(ControlConnectionError, match=complaint):
        received(len(body).to_bytes(4, "big") + body)


def test_the_handshake_is_the_same_in_every_version():
    handshake = [messages.AuthChallenge(6, "n"), messages.AuthRequest(6, "j", "n", "p"), messages.AuthReply()]
    assert [json.loads(encode(message)[4:]) for message in handshake] == [
        {"kind": "Greeting", "body": {"protocol": 6, "nonce": "n"}},
        {"kind": "Knock", "body": {"protocol": 6, "job": "j", "nonce": "n", "proof": "p"}},
        {"kind": "Admission", "body": {"proof": "", "refusal": None}},
    ]


def test_an_oversized_message_is_refused_unread():
    with pytest.raises(ControlConnectionError, match="size limit"):
        received(b"\x7f\xff\xff\xff")
