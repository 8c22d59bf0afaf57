"""The ring buffer through which a rank's records reach its agent."""

import mmap
import tempfile

from hypothesis import given
from hypothesis import strategies as st

from rankrun.inrank import ring_buffer

RING = 512


@given(st.lists(st.lists(st.integers(0, 20), max_size=60), max_size=8))
def test_a_reader_gets_whole_lines_in_order_and_knows_of_any_loss(batches):
    with tempfile.TemporaryFile() as file:
        file.truncate(RING)
        writer = ring_buffer.Writer(mmap.mmap(file.fileno(), 0), 0, RING)
        reader = ring_buffer.Reader(file.fileno(), 0, RING)
        for batch in batches:
            lines = [b"%d %b" % (number, b"x" * length) for number, length in enumerate(batch)]
            for line in lines:
                writer.write(line + b"\n")
            reader.overrun = False
            read = reader.new_lines()
            assert read == lines[len(lines) - len(read) :]
            assert read == lines or reader.overrun
            assert not reader.overrun or sum(map(len, lines)) > RING / 2
