"""`rankrun wrap` before a command that ends in torchrun."""

import json
import signal

import pytest

from harness import eventually
from harness.launching import free_port
from harness.stacks import stack_python

CALLER = """
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    def launch(entrypoint, *args, **more):
        settings = dict(rdzv_backend="c10d", rdzv_endpoint="localhost:0", run_id="x", max_restarts=0)
        config = LaunchConfig(1, 1, 2, start_method="fork", local_addr="127.0.0.1", **settings, **more)
        return elastic_launch(config, entrypoint)(*args)

    class OwnLogs(DefaultLogsSpecs): pass

    print(launch("true"))
    print(sorted(launch(lambda x: x + int(os.environ["RANK"]), 10).items()))
    print(len(launch("true", logs_specs=OwnLogs())))
    try:
        launch("sh", "-c", "exit $((RANK * 5))")
    except ChildFailedError as error:
        print("caught", list(error.failures))
    launch("sh", "-c", "exit $((RANK * 7))")
"""


def test_a_launch_gets_the_callers_setting_and_wraps_options_and_is_told_once(lab, runs):
    lab.script(
        """
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            sys.exit(3)
        names = "FROM_SHELL FROM_WRAP RANKRUN_FLAG_FAST RANKRUN_WRAP WORLD_SIZE".split()
        print(json.dumps([*map(os.environ.get, names), os.path.basename(os.getcwd()), input(), sys.argv[1:]]))
        """,
        "inner/job.py",
    )
    lab.write("go.sh", 'cd inner; FROM_SHELL=1 torchrun --max-restarts 0 job.py "$1" && touch after')
    options = "--max-restarts 1 --env FROM_WRAP=2 --flag fast=3 --report r.json --on-event 'cat >> $EVENTS'"
    events = lab.folder / "events"
    with open(lab.write("typed", "hello\n")) as typed:
        job = lab.run(f"wrap {options} sh go.sh", "${local_rank}", stdin=typed, env={"EVENTS": str(events)})
    assert job.printed == [["1", "2", "3", None, "1", "inner", "hello", ["0"]]]
    assert (lab.folder / "inner/after").exists()
    assert json.loads((lab.folder / "r.json").read_text())["run"]["restarts"] == 1
    assert job.err.count("rankrun: starting") == 1
    assert runs() == ["ok"]
    kinds = [json.loads(line)["event"] for line in events.read_text().splitlines()]
    assert len(kinds) == len(set(kinds)) >= 3


def test_a_caller_goes_on_as_it_would_after_each_kind_of_launch(lab, runs):
    lab.script(CALLER)
    job = lab.run("wrap --max-restarts 1 python job.py", exits=7)
    assert job.out.splitlines() == ["{0: None, 1: None}", "[(0, 10), (1, 11)]", "2", "caught [1]"]
    assert "since it calls a Python function" in job.err
    assert "since it has its own kind of logs, OwnLogs" in job.err
    assert "Traceback" not in job.err
    assert (job.report["exit_code"], job.cause["ranks"]) == (7, [1])
    assert sorted(runs()) == ["failed", "failed", "ok"]


def test_a_failure_that_a_subprocess_passes_on_is_told_once_on_the_oldest_torch(lab):
    lab.script("if rank == 1: sys.exit(9 if sys.argv[1:] == ['--local-rank=1'] else 1)", "rank.py")
    launch = [stack_python("torch2.4"), "-m", "torch.distributed.launch", "--nproc-per-node=2"]
    lab.script(f"subprocess.run({[*launch, f'--master-port={free_port()}', 'rank.py']}, check=True)")
    job = lab.run("wrap --no-watch python job.py", exits=9)
    assert (job.cause["code"], job.cause["ranks"]) == ("rank-exited", [1])
    assert job.err.count("[rank-exited]") == 1
    assert "ChildFailedError" not in job.err


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_each_rank_once_and_they_get_their_time(lab, signum):
    """At SIGINT, `subprocess.run` also kills torchrun."""
    lab.script(
        f"""
        def save(*_):
            print("saving"); time.sleep(2); print("saved"); sys.exit()
        signal.signal({int(signum)}, save)
        idle()
        """
    )
    launch = "env TORCH_ELASTIC_SHUTDOWN_TIMEOUT=60 torchrun --nproc-per-node 2 job.py"
    lab.script(f"try: subprocess.run({launch.split()})\nexcept KeyboardInterrupt: sys.exit(1)", "cli.py")
    job = lab.start("wrap python cli.py", env={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1"})
    lab.wait_until_idle(2)
    job.signal(signum)
    assert sorted(job.ends(128 + signum).out.split()) == ["saved", "saved", "saving", "saving"]
    assert job.err.count("[interrupted]") == 1
    assert "Traceback" not in job.err
    eventually(lambda: not lab.processes())


def test_each_node_has_its_own_wrap(lab, runs):
    lab.script("print(json.dumps([rank, os.environ['WORLD_SIZE']]))")
    launch = f"torchrun --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    nodes = [lab.start(f"wrap {launch} --node-rank {node} job.py") for node in range(2)]
    assert [node.ends().printed for node in nodes] == [[[0, "2"]], [[1, "2"]]]
    assert nodes[0].report["run"]["nnodes"] == 2
    assert runs() == ["ok"]
