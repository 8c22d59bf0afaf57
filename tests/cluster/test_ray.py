"""A real Ray cluster of three hosts: the transport with a stand-in launcher, and whole jobs."""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from harness import CASES, eventually, require
from harness.hosts import Hosts
from harness.launching import RANKRUN
from rankrun.core.interpreter import argv_for
from rankrun.platforms import framing

pytestmark = pytest.mark.xdist_group("ray")

TRANSPORT_MODULE = "rankrun.platforms.ray.main"
# The shipped directory is on the launchers' path, so this sitecustomize runs in their place.
STAND_IN = """
    import json, os, signal, socket, sys
    if "rankrun.cli.remote_node" in " ".join(sys.orig_argv):
        from rankrun.platforms import framing as frames
        node = int(sys.orig_argv[-1])
        def tell(kind, **fields):
            sys.stdout.buffer.writelines(frames.message_frames(node, kind, **fields))
            sys.stdout.flush()
        blocked = list(signal.pthread_sigmask(signal.SIG_BLOCK, ()))
        tell("hello", host=socket.gethostname(), files=os.listdir(), blocked=blocked, nice=os.nice(0),
             environ=dict(os.environ))
        for line in sys.stdin:
            exec(line)
        tell("bye")
        os._exit(0)
"""
GROUP_STATES = """
import ray
ray.init("auto", log_to_driver=False)
print(*(group["state"] for group in ray.util.placement_group_table().values()))
"""
JAX_JOB = """
    import jax, numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec
    jax.distributed.initialize()
    rows = NamedSharding(Mesh(np.array(jax.devices()), ("d",)), PartitionSpec("d"))
    batch = jax.make_array_from_process_local_data(rows, np.full(4, jax.process_index(), np.float32))
    step = jax.jit(lambda w, x: w - 0.25 * jax.grad(lambda w: ((w - x) ** 2).mean())(w))
    weight = np.float32(5)
    for _ in range(30):
        weight = step(weight, batch)
    print(f"{jax.process_count()} processes learned {float(weight):.3f}")
"""


@pytest.fixture(scope="module")
def ray_hosts(tmp_path_factory):
    require(importlib.util.find_spec("ray"), "needs Ray")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
        with Hosts(tmp_path_factory.mktemp("hosts"), "ray") as hosts:
            yield hosts


@pytest.fixture
def cluster(ray_hosts):
    yield ray_hosts
    for process in leftovers(ray_hosts):  # otherwise one failure would keep the cluster busy for the rest
        with contextlib.suppress(psutil.Error):
            process.kill()


class Transport:
    """Runs the Ray transport, and plays the driver's part."""

    def __init__(self, cluster, lab, *variables, host=2, **asked):
        lab.write("sitecustomize.py", STAND_IN)
        lab.write(".rayignore", ".launch*")
        spec = json.dumps({"nnodes": 3, "join_timeout": 100, "shutdown_timeout": 5, **asked})
        argv = argv_for(sys.executable, TRANSPORT_MODULE, spec)
        self.launch = lab.start("", command=cluster.on(host, *variables, *argv), stdin=subprocess.PIPE)

    def send(self, line):
        self.launch.process.stdin.write(f"{line}\n".encode())
        self.launch.process.stdin.flush()

    def close(self):
        self.launch.process.stdin.close()
        return self.launch.ends()

    def received(self):
        return list(framing.Reader().feed(self.launch.raw_out))

    def messages(self, kind, count):
        def by_node():
            all_ = [
                (got.node, json.loads(got.data)) for got in self.received() if got.stream == framing.MESSAGE
            ]
            return {node: message for node, message in all_ if message["kind"] == kind}

        eventually(
            lambda: len(by_node()) >= count or self.launch.process.poll() is not None, self.launch.__repr__
        )
        assert len(by_node()) == count, self.launch
        return by_node()

    @property
    def refusal(self):
        self.launch.ends(1)
        return self.messages("refusal", 1)[framing.NO_NODE]["finding"]


def running(cluster, host, *words):
    found = []
    for pid in subprocess.check_output(["ip", "netns", "pids", cluster.names[host]]).split():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(int(pid))
            if process.name() != "nsenter" and any(word in " ".join(process.cmdline()) for word in words):
                found.append(process)
    return found


def leftovers(cluster):
    words = ("rankrun.", "-m rankrun", "job.py", "LauncherActor")
    return [process for host in range(4) for process in running(cluster, host, *words)]


def assert_nothing_is_left(cluster):
    eventually(lambda: not leftovers(cluster), lambda: [each.cmdline() for each in leftovers(cluster)])
    ask = cluster.on(1, sys.executable, "-Ic", GROUP_STATES)
    eventually(lambda: set(subprocess.check_output(ask, text=True).split()) == {"REMOVED"})


def test_the_transport_relays_input_and_output(cluster, lab):
    transport = Transport(cluster, lab, resources={"TPU": 4, "neuron_cores": 1})
    hellos = transport.messages("hello", 3)
    assert [hellos[node]["host"] for node in range(3)] == cluster.names[1:]
    for hello in hellos.values():
        assert ("sitecustomize.py" in hello["files"], hello["blocked"]) == (True, [])
        assert hello["nice"] == os.nice(0)
        assert hello["environ"]["NEURON_RT_VISIBLE_CORES"] in ("0", "1")
        assert not {"OMP_NUM_THREADS", "TPU_VISIBLE_CHIPS", "TPU_HOST_BOUNDS"} & set(hello["environ"])

    (process,) = running(cluster, 2, TRANSPORT_MODULE)
    for signum in (signal.SIGINT, signal.SIGTERM):
        process.send_signal(signum)
    transport.send("sys.stdout.buffer.writelines(frames.output_frames(node, 'o', bytes(range(256)) * 9999))")
    transport.send("print('warned', node, file=sys.stderr); tell('done'); node == 0 and os._exit(3)")
    transport.messages("done", 3)
    assert list(transport.messages("gone", 1)) == [0]
    running(cluster, 2, "LauncherActor")[0].kill()
    assert sorted(transport.messages("gone", 2)) == [0, 1]

    errors = sorted(transport.close().err.splitlines())
    assert (errors[0].startswith("rankrun: Ray lost node 1"), errors[1:]) == (
        True,
        [f"warned {n}" for n in range(3)],
    )
    assert list(transport.messages("bye", 1)) == [2]
    received = transport.received()
    assert all(got.stream for got in received)
    for node in range(3):
        own = [got for got in received if got.node == node]
        assert b"".join(got.data for got in own if got.stream == "o") == bytes(range(256)) * 9999
        assert json.loads(own[-1].data) == {"kind": "gone", "last_output": ""}
    assert_nothing_is_left(cluster)


def test_a_busy_cluster_is_waited_for(cluster, lab):
    first = Transport(cluster, lab, nproc="neuron")
    first.messages("hello", 3)
    patient, hasty, leaving = (
        Transport(cluster, lab, host=host, nproc="neuron", join_timeout=seconds)
        for host, seconds in ((1, 100), (3, 0), (3, 100))
    )
    assert hasty.refusal["code"] == "ray-cluster-busy"
    leaving.launch.says("is busy; waiting up to 100 s for 3 nodes with neuron_cores=2")
    assert leaving.close().out == ""
    running(cluster, 2, TRANSPORT_MODULE)[0].kill()
    patient.messages("hello", 3)
    patient.close()
    assert_nothing_is_left(cluster)


@pytest.mark.parametrize(
    ("host", "variables", "code"),
    [
        (0, [], "ray-no-cluster"),
        (2, ["RAY_ADDRESS=local"], "ray-no-cluster"),
        (2, ["RAY_ADDRESS=10.77.0.11:1"], "ray-no-cluster"),
        (0, ["RAY_ADDRESS=10.77.0.11:6379"], "ray-outside-cluster"),
        (0, ["RAY_ADDRESS=http://10.77.0.11:8265"], "ray-outside-cluster"),
        (2, ["RAY_AUTH_TOKEN=wrong"], "ray-token-refused"),
        (2, ["RAY_AUTH_TOKEN_PATH=", "HOME=/run"], "ray-token-refused"),
    ],
)
def test_a_cluster_that_cannot_be_reached(cluster, lab, host, variables, code):
    assert Transport(cluster, lab, *variables, host=host).refusal["code"] == code


def test_no_ray_installed(cluster, lab):
    lab.write("ray.py", "raise ImportError('no ray')")
    assert Transport(cluster, lab, f"PYTHONPATH={lab.folder}").refusal["code"] == "ray-not-installed"


def test_a_working_directory_that_is_too_large(cluster, lab):
    os.truncate(lab.write("data/shard", ""), 1 << 30)
    refusal = Transport(cluster, lab).refusal
    assert (refusal["code"], "1,024 MiB  data" in refusal["message"]) == ("ray-folder-unshipped", True)


def test_a_node_without_rankrun(cluster, lab):
    package = sys.modules["rankrun"].__path__[0]
    subprocess.run(cluster.on(3, "mount", "-t", "tmpfs", "tmpfs", package), check=True)
    try:
        refusal = Transport(cluster, lab).refusal
    finally:
        subprocess.run(cluster.on(3, "umount", package), check=True)
    assert (refusal["code"], refusal["hosts"]) == ("ray-node-lacks-rankrun", cluster.names[3:])
    assert "pip install rankrun==" in refusal["fix"]


def test_torch_trains(cluster, lab):
    shutil.copy(CASES / "healthy/train_ddp.py", lab.folder)
    job = cluster.start(lab, 2, "--platform ray --nnodes 3 train_ddp.py").ends()
    assert (job.out.split()[0], job.report["findings"]) == ("loss", [])


def test_jax_trains(cluster, lab):
    lab.script(JAX_JOB)
    job = cluster.start(lab, 1, "--platform ray --nnodes 3 job.py", "JAX_PLATFORMS=cpu").ends()
    assert job.out.count("3 processes learned 1.000") == 3


def test_the_causing_ranks_exit_code_survives(cluster, lab):
    lab.script("sys.exit(7) if rank == 7 else idle()")
    job = cluster.start(lab, 1, "--platform ray --nnodes 3 --nproc-per-node 3 job.py").ends(7)
    assert (job.cause["ranks"], job.cause["hosts"]) == ([7], cluster.names[3:])


def test_a_cluster_that_cannot_fit_the_job(cluster, lab):
    lab.script("")
    job = cluster.start(lab, 1, "--platform ray --nnodes 2 --ray-resources GPU=8 job.py").ends(78)
    assert job.cause["code"] == "ray-cannot-fit"
    assert "2 nodes with GPU=8" in job.err


def test_nothing_survives_the_driver(cluster, lab):
    lab.script(f"os.chdir({str(lab.folder)!r}); idle()")
    cluster.start(lab, 1, "--platform ray --nnodes 3 job.py")
    lab.wait_until_idle(3)
    (driver,) = running(cluster, 1, "--platform ray")
    driver.kill()
    assert_nothing_is_left(cluster)


def test_inside_ray_job_submit(cluster, lab):
    lab.script("print(rank, os.environ['GREETING'], open('../note').read())", name="src/job.py")
    lab.write("note", "shipped")
    job = lab.run(
        "ray job submit --address http://127.0.0.1:8265 --working-dir . --runtime-env-json",
        json.dumps({"env_vars": {"GREETING": "hello"}}),
        *("--", "env", "-C", "src", *RANKRUN, "--platform", "ray", "--nnodes", "3", "job.py"),
        command=cluster.on(1),
    )
    assert [f"{rank} hello shipped" in job.out for rank in range(3)] == [True] * 3, job
