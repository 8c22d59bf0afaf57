"""Output to files and pipes."""

import subprocess
from collections import Counter

import pytest

from harness import eventually
from harness.launching import RANKRUN


@pytest.mark.parametrize("options", ["", "--tee 3 --log-dir logs"])
def test_no_line_is_torn_or_lost(lab, options):
    lab.script("for n in range(20_000): print(rank, 'x' * (20_000 if n % 1000 == 0 else 30), rank)")
    lines = Counter(
        line.rpartition(":")[2] for line in lab.run(f"--nproc 4 {options} job.py").out.splitlines()
    )
    sizes = {30: 19_980, 20_000: 20}
    assert lines == {f"{rank} {'x' * size} {rank}": n for rank in range(4) for size, n in sizes.items()}


def test_a_line_written_slowly_stays_whole(lab):
    lab.script("print(rank, end=''); time.sleep(0.5); print(rank)")
    assert sorted(lab.run("--nproc 3 job.py").out.split()) == ["00", "11", "22"]


def test_bytes_pass_unchanged(lab):
    data = bytes(range(256)) * 2
    lab.script(f"sys.stdout.buffer.write({data!r})")
    assert lab.run("job.py").raw_out == data


def test_last_lines_without_a_newline_are_kept_apart(lab):
    assert lab.run("--nproc 2 --no-python printf end").out.split() == ["end", "end"]


def test_both_streams_keep_their_order_in_one_file(lab):
    lab.script("for n in range(500): print(n, file=[sys.stdout, sys.stderr][n % 2])")
    assert lab.run("job.py", stderr=subprocess.STDOUT).out.splitlines()[1:] == list(map(str, range(500)))


def test_a_progress_bar_is_seen_before_it_ends(lab):
    lab.script("print('\\r10%', end=''); wait_for('go'); print('\\r100%')")
    job = lab.start("--tee 1 --log-dir logs job.py")
    eventually(lambda: "10%" in job.out)
    lab.write("go", "")
    assert job.ends().out.split("\r")[-1] == "[default0]:100%\n"


def test_a_closed_pipe_does_not_end_the_job(lab):
    lab.script("for n in range(100_000): print(n)\ntouch('finished')")
    job = lab.start("job.py", stdout=subprocess.PIPE)
    assert job.process.stdout.readline() == b"0\n"
    job.process.stdout.close()
    job.ends().says("closed by its reader")
    assert (lab.folder / "finished").exists()


def test_closed_standard_streams(lab):
    lab.script("print('x'); touch('finished')")
    lab.run("job.py", command=("sh", "-c", 'exec "$@" <&- >&- 2>&-', "-", *RANKRUN))
    assert (lab.folder / "finished").exists()
