"""A check's child process is given up at its deadline."""

import asyncio
import os

import psutil
import pytest

from harness import eventually
from rankrun.core.offload import run_for_json


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_children_of_a_wrapper_do_not_outlast_the_deadline(tmp_path):
    pid_file, finished = tmp_path / "pid", tmp_path / "finished"
    wrapper = ["sh", "-c", '(sleep 60; : > "$1") & echo $! > "$0"; wait', str(pid_file), str(finished)]

    async def run():
        task = asyncio.create_task(run_for_json("the wrapper", wrapper, os.environ, 600))
        await asyncio.to_thread(eventually, lambda: pid_file.exists() and pid_file.read_text())
        # asyncio needs a few turns of the loop to attach the pipes, however quick the wrapper was.
        for _ in range(20):
            await asyncio.sleep(0)
        await asyncio.wait_for(task, 0)

    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(run())
    eventually(lambda: has_ended(int(pid_file.read_text())))
    assert not finished.exists()
