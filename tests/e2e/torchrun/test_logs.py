"""Log files, their directory and the console, compared with the real torchrun."""

import json

import pytest

from harness.launching import RANKRUN, TORCHRUN

PRINTS = """
    print(f"loss {rank}")
    print(f"other {rank}")
    print(f"warning {rank}", file=sys.stderr)
    time.sleep(0.5)  # torchrun loses the last lines of a rank that ends at once
"""


def logs(directory):
    (run,) = directory.iterdir()
    files = {str(path.relative_to(run)): sorted(path.read_text().splitlines()) for path in run.rglob("*.log")}
    return run.name.partition("_")[0], files


@pytest.mark.parametrize(
    "options",
    [
        "--redirects 3",
        "--tee 3 --role w --duplicate-stdout-filters loss --duplicate-stderr-filters warn",
        "-r 0:1 -t 1:3",
        "--tee 1 --local-ranks-filter 1",
    ],
)
def test_same_files_and_console(lab, options):
    lab.script(PRINTS)
    seen = []
    for name, command in (("ours", RANKRUN), ("theirs", TORCHRUN)):
        rendezvous = "--rdzv-backend c10d --rdzv-endpoint localhost:0 --rdzv-id job7"
        job = lab.run(f"{rendezvous} --nproc-per-node 2 --log-dir {name} {options} job.py", command=command)
        warnings = [line for line in job.err.splitlines() if line.rstrip("01").endswith("warning ")]
        seen.append((logs(lab.folder / name), sorted(job.out.splitlines()), sorted(warnings)))
    assert seen[0] == seen[1]


def test_prefix_template(lab):
    lab.script("print('hi')")
    template = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${role_name}/${rank}/${local_rank}> "}
    assert lab.run("--tee 1 --log-dir logs job.py", env=template).out == "default/0/0> hi\n"


@pytest.mark.parametrize(
    "decorator", ["from torch.distributed.elastic.multiprocessing.errors import record\n@record", ""]
)
def test_error_file_with_and_without_record(lab, decorator):
    lab.script(f"{decorator}\ndef main(): raise KeyError('shard')\nmain()")
    job = lab.run(
        "--no-preflight --log-dir logs job.py", exits=1, env={"TORCHELASTIC_ERROR_FILE": "top.json"}
    )
    (path,) = (lab.folder / "logs").glob("*/attempt_0/0/error.json")
    record = json.loads(path.read_text())["message"]
    assert record["message"] == "KeyError: 'shard'"
    assert "in main" in record["extraInfo"]["py_callstack"]
    assert job.err.count("KeyError: 'shard'") == 1
    assert "KeyError" in json.loads((lab.folder / "top.json").read_text())["message"]["message"]


def test_event_log_on_the_console(lab):
    lab.script("")
    assert "torchelastic.worker.status.SUCCEEDED" in lab.run("--event-log-handler console job.py").err
