"""The mesh test, and the override of a loopback address, on three real hosts."""

import subprocess

import pytest

from harness import CASES

WORKERS = (1, 2, 3)
TRAIN = CASES / "healthy/train_ddp.py"
# A job that is known to need the network, with a framework that is imported at once and cannot be probed.
NEEDS_NETWORK = (
    "import torch.distributed as dist; dist.init_process_group('gloo'); "
    "print(os.environ.get('GLOO_SOCKET_IFNAME'))"
)
RANDOM_PORTS = "iifname eth0 tcp sport != 29500"


def launch(lab, hosts, words, *variables, workers=WORKERS):
    rendezvous = f"--nnodes {len(workers)} --master-addr {hosts.names[1]}"
    variables = (f"PYTHONPATH={lab.folder}/site-packages", *variables)
    return [
        hosts.start(lab, host, f"{rendezvous} --node-rank {node} {words}", *variables)
        for node, host in enumerate(workers)
    ]


@pytest.fixture
def job(lab):
    lab.write("site-packages/torch/__init__.py", "")
    lab.write("site-packages/torch/distributed.py", "def init_process_group(backend): pass")
    return lab.script(NEEDS_NETWORK)


def name_loopback(hosts, *numbers):
    for number in numbers:
        path = hosts.folder / hosts.names[number] / "etc/hosts"
        path.write_text(path.read_text().replace(hosts.address(number), "127.0.1.1"))


def test_a_healthy_network_passes(lab, hosts, job):
    nodes = launch(lab, hosts, f"--strict {job}")
    for node in nodes:
        assert node.ends().report["findings"] == []
        assert "the hosts reach each other" in node.report["check_notes"]["reachability"]


@pytest.mark.parametrize(
    ("host", "rule", "code", "at_fault"),
    [
        (3, "ip saddr 10.77.0.12", "network-partition", [2, 3]),
        (3, "iifname eth0 meta length > 1400", "large-packets-dropped", [3]),
        (1, "iifname eth0 meta length > 1400", "large-packets-dropped", [1]),
        (2, RANDOM_PORTS, "ports-blocked", [2]),
    ],
    ids=["partition", "large packets", "large packets at the coordinator", "random ports"],
)
def test_a_broken_network_is_refused_and_the_culprit_named(lab, hosts, job, host, rule, code, at_fault):
    hosts.drop(host, rule)
    # Long arguments make the control messages larger than a packet.
    for node in launch(lab, hosts, f"{job} {'word ' * 3000}"):
        assert [finding["code"] for finding in node.ends(78).report["findings"]] == [code]
        assert node.cause["hosts"] == [hosts.names[number] for number in at_fault]
        assert node.cause["ranks"] == [number - 1 for number in at_fault]


@pytest.mark.parametrize(
    "script",
    ["print('ran')", f"os.environ['GLOO_SOCKET_IFNAME'] = 'ran'; {NEEDS_NETWORK}"],
    ids=["none", "own"],
)
def test_a_job_that_may_work_anyway_only_gets_a_warning(lab, hosts, job, script):
    lab.script(script)
    hosts.drop(2, f"{RANDOM_PORTS} tcp flags == syn")
    for node in launch(lab, hosts, job, workers=(1, 2)):
        assert node.ends().out == "ran\n"
        assert (node.cause["code"], node.cause["severity"]) == ("ports-blocked", "warning")
        assert node.cause["hosts"] == [hosts.names[2]]


def test_a_slow_host_is_warned_of(lab, hosts, job):
    shaping = "tc qdisc add dev eth0 root tbf rate 8mbit burst 32kb latency 20ms"
    subprocess.run(hosts.on(3, *shaping.split()), check=True)
    for node in launch(lab, hosts, job):
        assert (node.ends().cause["code"], node.cause["hosts"]) == ("link-slow", [hosts.names[3]])


def test_torch_trains_although_every_name_resolves_to_loopback(lab, hosts):
    name_loopback(hosts, *WORKERS)
    nodes = launch(lab, hosts, TRAIN)
    for node in nodes:
        assert node.ends().report["checks"]["reachability"] == "pass"
        assert node.err.count("GLOO_SOCKET_IFNAME=eth0") == 1
    assert "loss" in nodes[0].out


def test_only_the_hosts_that_need_the_override_get_it(lab, hosts, job):
    name_loopback(hosts, 1)
    assert [node.ends().out for node in launch(lab, hosts, job)] == ["eth0\n", "None\n", "None\n"]


def test_the_users_own_interface_is_never_overruled(lab, hosts, job):
    for node in launch(lab, hosts, job, "GLOO_SOCKET_IFNAME=lo"):
        assert node.ends(78).cause["code"] == "loopback-address"
        assert "GLOO_SOCKET_IFNAME=lo" in node.cause["message"]


def test_jax_on_the_cpu_is_refused_with_a_fix(lab, hosts):
    name_loopback(hosts, 2, 3)
    lab.script("import jax; jax.distributed.initialize()")
    for node in launch(lab, hosts, "job.py", "JAX_PLATFORMS=cpu"):
        assert (node.ends(78).cause["code"], node.cause["hosts"]) == ("loopback-address", hosts.names[2:])
        assert "/etc/hosts" in node.cause["fix"]


def test_launchers_that_share_a_host_need_no_override(lab, hosts, job):
    name_loopback(hosts, 1)
    for node in launch(lab, hosts, f"--strict {job}", workers=(1, 1)):
        assert node.ends().out == "None\n"


def test_the_probe_says_that_it_broke_across_hosts(lab, hosts):
    hosts.drop(2, RANDOM_PORTS)
    words = f"--nproc 2 --skip ports-blocked --probe-timeout 4 {TRAIN}"
    for node in launch(lab, hosts, words, workers=(1, 2)):
        assert "across hosts; within each it worked" in node.ends(78).cause["message"]


def test_nodes_meet_at_a_name_that_resolves_only_later(lab, hosts):
    lab.script("import torch.distributed as dist; dist.init_process_group('gloo')")
    words = "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint pod-0.service job.py"
    nodes = [hosts.start(lab, number, words) for number in (1, 2)]
    nodes[0].says("waiting for")
    for name in hosts.names[1:3]:
        with open(hosts.folder / name / "etc/hosts", "a") as file:
            file.write(f"{hosts.address(1)} pod-0.service\n")
    assert [node.ends().report["checks"]["reachability"] for node in nodes] == ["pass"] * 2


def test_real_hosts_train_together(lab, hosts):
    words = f"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint {hosts.names[0]}:29500 --rdzv-id job {TRAIN}"
    for node in [hosts.start(lab, node, words) for node in (1, 0)]:
        assert node.ends().report["checks"]["reachability"] == "pass"
