from hypothesis import given
from hypothesis import strategies as st

from rankrun.platforms import framing


@given(st.binary(min_size=1, max_size=3000), st.integers(1, 2000))
def test_frames_pass_a_noisy_transport_in_any_pieces(data, size):
    lines = framing.output_frames(3, framing.STDOUT, data)
    sent, reader = b"Welcome\nno newline" + b"".join(lines), framing.Reader()
    received = [got for start in range(0, len(sent), size) for got in reader.feed(sent[start : start + size])]
    assert b"".join(got.data for got in received if (got.node, got.stream) == (3, framing.STDOUT)) == data
    assert max(map(len, lines)) < 1024
