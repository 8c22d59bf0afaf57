"""How long the agent believes that a rank has been in a wait."""

import asyncio
import json

import pytest

from rankrun.watch.process import WatchedProcess


@pytest.mark.parametrize("known", [True, False])
def test_a_known_wait_keeps_its_age_when_one_sample_misses_it(known):
    wait, process = {"group": 1, "first": 9, "last": 9, "known": known}, WatchedProcess(0, 1, None)

    def receive(*snapshots):
        async def listen():
            reader = asyncio.StreamReader()
            reader.feed_data("".join(json.dumps({"waits": waits}) + "\n" for waits in snapshots).encode())
            reader.feed_eof()
            await process.listen(reader)

        asyncio.run(listen())
        return process.since(wait)

    first = receive([wait])
    assert receive([wait]) == first
    assert (receive([], [wait]) == first) == known
