"""Restarts that avoid bad hosts, with launchers on loopback and ranks that import no framework."""

import json
import shutil
import signal
import subprocess

import pytest

from harness import ROOT, require
from harness.launching import free_port

ECC = "CUDA error: uncorrectable ECC error encountered"
# A rank raises what is in the file fail-ATTEMPT-NODE, or in fail-rankRANK. NODE tells the launchers apart.
JOB = """
    attempt, node = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["NODE"]
    touch(f"attempt{attempt}-rank{rank}-node{node}")
    while not os.path.exists("go"):
        for path in map(pathlib.Path, (f"fail-{attempt}-{node}", f"fail-rank{rank}")):
            if path.exists() and (text := path.read_text()):
                raise RuntimeError(text)
        time.sleep(0.02)
"""
# Replaces getenv in the stand-in for NVML, so that a GPU can be lost while its launcher runs.
MARKERS = """
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
char *marker(const char *name) {
    char path[200];
    snprintf(path, sizeof path, "%s-%s", name, getenv("NODE"));
    return access(path, F_OK) ? NULL : "1";
}
"""


def start(lab, count, options, names=("NODE",), **env):
    """Each launcher has its number in the variables `names`."""
    lab.script(JOB)
    rendezvous = f"--master-port {free_port()} --skip scan,symmetry {options}"
    words = (f"{rendezvous} --node-rank {n} --rdzv-conf is_host={n == 0} job.py" for n in range(count))
    return [lab.start(own, env=dict.fromkeys(names, str(n)) | env) for n, own in enumerate(words)]


def start_elastic(lab, count, options):
    lab.script(JOB)
    rendezvous = f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()} --skip scan,symmetry {options}"
    return [
        lab.start(
            f"{rendezvous} --rdzv-conf is_host={n == 0},last_call_timeout=8 job.py", env={"NODE": str(n)}
        )
        for n in range(count)
    ]


def runs(lab, attempt, nodes):
    lab.wait_for(*(f"attempt{attempt}-rank{rank}-node{node}" for rank, node in enumerate(nodes)))


def finish(lab, launchers):
    lab.write("go", "")
    for launcher in launchers:
        launcher.ends()
    return launchers[0].report


def codes(report):
    return [finding["code"] for finding in report["findings"]]


@pytest.fixture
def gpus(lab):
    require(shutil.which("cc"), "there is no C compiler")
    for command in (
        ["-c", "-Dgetenv=marker", ROOT / "tests/harness/fake_nvml.c"],
        ["-shared", "-o", "libnvidia-ml.so.1", "fake_nvml.o", lab.write("markers.c", MARKERS)],
    ):
        subprocess.run(["cc", "-fPIC", *command], cwd=lab.folder, check=True)
    lab.environ["LD_LIBRARY_PATH"] = f"{lab.folder}:{lab.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")


def test_both_an_exception_and_an_abort_get_their_cause(lab):
    lab.script(f"""
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise RuntimeError("{ECC}")
        print("  what():  watchdog thread terminated with exception: {ECC}", file=sys.stderr)
        os.abort()
    """)
    report = lab.run("--max-restarts 1 job.py", exits=134).report
    assert codes(report) == ["rank-killed", "device-error", "rank-raised", "device-error", "host-kept"]
    assert "hardware" in report["findings"][0]["fix"]
    assert len(report["bad_hosts"]) == 1
    (incident,) = report["incidents"]
    assert (incident["action"], incident["began"] <= incident["resumed"]) == ("restarted", True)


def test_a_job_that_cannot_be_requeued_keeps_its_restarts(lab):
    lab.script(f"if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': raise RuntimeError('{ECC}')")
    assert "host-kept" in codes(lab.run("--max-restarts 3 --requeue job.py").report)


def test_a_hang_timeout_restarts_the_job_and_a_mismatch_does_not(lab):
    lab.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            idle()
        dist.barrier() if rank else dist.all_reduce(torch.ones(1))
    """)
    report = lab.run("--nproc 2 --no-preflight --hang-timeout 4 --max-restarts 3 job.py", exits=70).report
    assert codes(report) == ["collective-mismatch", "hang-timeout"]
    assert [incident["cause"]["code"] for incident in report["incidents"]] == ["hang-timeout"]


def test_spares_replace_a_bad_node_and_a_lost_one_and_may_be_lost_themselves(lab):
    nodes = start(lab, 5, "--nnodes 2 --spare-nodes 3 --max-restarts 5")
    runs(lab, 0, [0, 1])
    nodes[2].signal(signal.SIGKILL)
    nodes[0].says("The ranks are not affected")
    lab.write("fail-0-0", ECC)
    runs(lab, 1, [3, 1])
    nodes[1].signal(signal.SIGTERM)
    runs(lab, 2, [3, 4])
    nodes[4].signal(signal.SIGKILL)
    for node in (nodes[0], nodes[3]):
        assert "Too few spares" in node.ends(75).cause["message"]
    assert [each["cause"]["code"] for each in nodes[0].report["incidents"]] == ["rank-raised", "host-lost"]
    assert nodes[0].report["bad_hosts"]


@pytest.mark.parametrize("deputy", ["replaced", "lost"])
def test_one_launcher_speaks_for_a_lost_coordinator_after_the_nodes_have_changed(lab, deputy):
    options = "--nnodes 2 --spare-nodes 2 --max-restarts 5 --on-event 'cat >> events'"
    nodes = start(lab, 4, options, names=("NODE", "PMI_RANK"), PMI_SIZE="4")  # as if they shared a console
    runs(lab, 0, [0, 1])
    if deputy == "lost":
        nodes.pop(1).signal(signal.SIGKILL)
    else:
        lab.write("fail-0-1", ECC)
    runs(lab, 1, [0, 2])
    nodes[0].signal(signal.SIGKILL)
    assert sum(node.ends(75).err.count("lost the coordinator") for node in nodes[1:]) == 1
    events = [json.loads(line)["event"] for line in (lab.folder / "events").read_text().splitlines()]
    assert events.count("end") == 1


def test_a_node_that_keeps_failing_is_replaced_and_comes_back_as_the_last_resort(lab):
    nodes = start(lab, 3, "--nnodes 2 --spare-nodes 1 --max-restarts 5")
    for attempt in range(2):
        runs(lab, attempt, [0, 1])
        lab.write(f"fail-{attempt}-1", "flaky")
    runs(lab, 2, [0, 2])
    lab.write("fail-2-0", ECC)
    runs(lab, 3, [1, 2])
    assert codes(finish(lab, nodes)).count("host-left-out") == 2


def test_a_bug_on_rank_0_moves_it_once_and_names_no_bad_host(lab):
    lab.write("fail-rank0", "a bug")
    nodes = start(lab, 4, "--nnodes 2 --spare-nodes 2 --max-restarts 6")
    assert [node.code for node in nodes] == [1] * 4
    report = nodes[0].report
    assert (codes(report).count("host-left-out"), "bad_hosts" in report) == (1, False)
    assert not list(lab.folder.glob("attempt*-node3"))
    assert "was not its cause" in nodes[0].err


def test_gpus_are_checked_at_the_start_and_again_before_a_restart(lab, gpus):
    lab.write("FAKE_LOST-1", "")
    nodes = start(lab, 4, "--nnodes 2 --spare-nodes 2 --max-restarts 5")
    runs(lab, 0, [0, 2])
    lab.write("fail-0-0", "a failure that leaves the GPUs alone")
    runs(lab, 1, [0, 2])
    lab.write("FAKE_ECC-0", "")
    lab.write("fail-1-2", "a failure elsewhere")
    runs(lab, 2, [3, 2])
    left_out = [each["message"] for each in finish(lab, nodes)["findings"] if each["code"] == "host-left-out"]
    assert ("(gpu-lost)" in left_out[0], "ECC" in left_out[1], len(left_out)) == (True, True, 2)


def test_an_elastic_job_shrinks_past_a_bad_node_while_enough_remain(lab):
    nodes = start_elastic(lab, 2, "--nnodes 1:2 --max-restarts 5")
    runs(lab, 0, [0, 1])
    lab.write("fail-0-1", ECC)
    runs(lab, 1, [0])
    nodes[1].ends(1)
    lab.write("fail-1-0", ECC)
    runs(lab, 2, [0])
    report = finish(lab, nodes[:1])
    assert [incident["action"].split()[:2] for incident in report["incidents"]] == [
        ["restarted", "without"],
        ["restarted"],
    ]
    assert codes(report)[-1] == "host-kept"


def test_an_elastic_job_takes_a_suspect_back_when_it_loses_another_node(lab):
    nodes = start_elastic(lab, 3, "--nnodes 2:3 --max-restarts 5")
    for attempt in range(2):
        runs(lab, attempt, [0, 1, 2])
        lab.write(f"fail-{attempt}-1", "flaky")
    runs(lab, 2, [0, 2])
    nodes[2].signal(signal.SIGTERM)
    runs(lab, 3, [0, 1])
    assert finish(lab, nodes[:2])["incidents"][-1]["cause"]["code"] == "host-lost"
