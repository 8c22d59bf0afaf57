import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun.driver.protocol import Greeting, Hello, Notice
from rankrun.platforms import framing


@given(st.binary(min_size=1, max_size=3000), st.integers(1, 2000))
def test_frames_pass_a_noisy_transport_in_any_pieces(data, size):
    lines = framing.output_frames(3, framing.STDOUT, data)
    sent, reader = b"Welcome\nno newline" + b"".join(lines), framing.Reader()
    received = [got for start in range(0, len(sent), size) for got in reader.feed(sent[start : start + size])]
    assert b"".join(got.data for got in received if (got.node, got.stream) == (3, framing.STDOUT)) == data
    assert max(map(len, lines)) < 1024


def test_a_long_message_arrives_whole():
    message = Notice("x" * 5000)
    (received,) = framing.Reader().feed(message.encode(3))
    assert (received.node, framing.decode_message(received.data)) == (3, message)


@pytest.mark.parametrize(
    ("message", "sent"),
    [
        (Greeting(1, "a"), {"kind": "greet", "port": 1, "id": "a"}),
        (
            Hello("9", "h", 1, ("a",)),
            {"kind": "hello", "version": "9", "host": "h", "port": 1, "addresses": ["a"]},
        ),
    ],
)
def test_the_first_exchange_is_the_same_in_every_version(message, sent):
    (received,) = framing.Reader().feed(message.encode())
    assert json.loads(received.data).items() >= sent.items()
    assert framing.decode_message(json.dumps({**sent, "added_later": 1}).encode()) == message


def test_an_unknown_kind_of_message_is_ignored():
    assert framing.decode_message(b'{"kind": "added-later"}') is None


@pytest.mark.parametrize("data", [b"{", b"[]", b'{"kind": "say"}', b'{"kind": "say", "text": 1}'])
def test_a_malformed_message_is_refused(data):
    with pytest.raises(ValueError, match=r"(?i)expect|object|missing"):
        framing.decode_message(data)
