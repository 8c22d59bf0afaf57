"""The ring that a ledger passes through, the reading of compiled programs, and the age of a wait."""

import asyncio
import json
import mmap
import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun.inrank import ring_buffer
from rankrun.inrank.compat.jax.programs import exchanges
from rankrun.watch.process import WatchedProcess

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


def partners(groups, processes, me):
    hlo = f"  %sum = f32[4]{{0}} all-reduce(%x), channel_id=1, replica_groups={groups}, to_apply=%add"
    found = exchanges("step", hlo, processes, me)
    return found and found[0]


@given(st.integers(1, 4), st.integers(1, 4), st.booleans(), st.data())
def test_all_spellings_of_replica_groups_agree(rows, columns, along_rows, data):
    grid = np.arange(rows * columns).reshape(rows, columns)
    groups = (grid if along_rows else grid.T).tolist()
    me = data.draw(st.integers(0, grid.size - 1))
    spellings = [
        str(groups).replace("[", "{").replace("]", "}").replace(" ", ""),
        f"[{len(groups)},{len(groups[0])}]<=[{rows},{columns}]" + "T(1,0)" * (not along_rows),
        f"mesh['a'={rows},'b'={columns}] {{'{'b' if along_rows else 'a'}'}}",
    ]
    mine = next(group for group in groups if me in group)
    for spelling in spellings:
        assert partners(spelling, list(range(grid.size)), me) == (mine if mine[1:] else None)


def test_a_collective_among_one_process_devices_needs_no_peer():
    assert partners("{{0,1},{2,3}}", [0, 0, 1, 1], 0) is None
    assert partners("{}", [0, 0, 1, 1], 0) == [0, 1]


def test_a_group_of_one_replica_with_a_channel_spans_its_partitions():
    assert partners("{{0}}, channel_id=1", [0, 1], 0) == [0, 1]
    assert partners("{{0}}, channel_id=1, use_global_device_ids=true", [0, 1], 0) is None


def test_an_exchange_between_slices_needs_all_the_programs_processes():
    line = 'send(%x), frontend_attributes={_xla_host_transfer_handler_name="xla_megascale_runtime"}'
    assert exchanges("step", line, [0, 0, 1, 2], 1)[0] == [0, 1, 2]


def test_an_unknown_spelling_is_not_guessed_at():
    with pytest.raises(ValueError, match="unknown replica groups"):
        partners("ring(4)", [0, 1], 0)


@pytest.mark.parametrize("known", [True, False])
def test_a_known_wait_keeps_its_age_when_one_look_misses_it(known):
    wait, subject = {"group": 1, "first": 9, "last": 9, "known": known}, WatchedProcess(0, 1, None)

    def hear(*poses):
        async def listen():
            reader = asyncio.StreamReader()
            reader.feed_data("".join(json.dumps({"waits": waits}) + "\n" for waits in poses).encode())
            reader.feed_eof()
            await subject.listen(reader)

        asyncio.run(listen())
        return subject.since(wait)

    first = hear([wait])
    assert hear([wait]) == first
    assert (hear([], [wait]) == first) == known
