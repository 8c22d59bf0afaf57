"""NCCL on TCP sockets, between hosts that have InfiniBand."""

import pytest

from harness.hardware import write_port
from rankrun_preflight.reachability import ProbeState, socket_findings, sockets, why_sockets

LOADS = {"NCCL_IBVERBS_LIB": "libc.so.6"}  # any library that exists


def log(*more, network="Socket", nodes=2):
    lines = [*more, f"Using network {network}", f"comm 0x1 rank 0 nRanks 2 nNodes {nodes} localRanks 1"]
    return "".join(f"gpu-01:7:9 [0] NCCL INFO {line}\n" for line in lines)


@pytest.fixture
def root(scratch, monkeypatch):
    monkeypatch.setattr(sockets, "VERBS_LIBRARIES", ("libabsent.so",))
    write_port(scratch.folder)
    scratch.write("dev/infiniband/uverbs0", "")
    return scratch.folder


@pytest.mark.parametrize(
    ("text", "environ", "cause"),
    [
        (log(), {"NCCL_IB_DISABLE": "1"}, "disabled"),
        (log("NCCL_IB_DISABLE set by environment to 1."), {}, "disabled"),
        (log("NCCL_NET set by environment to Socket"), {}, "chosen"),
        (log(), {}, "no-library"),
        (log("NCCL_IB_HCA set to mlx4"), LOADS, "excluded"),
        (log(), LOADS, "unknown"),
        (log(network="IB"), {}, ""),
        (log(network="AWS Libfabric"), {"NCCL_IB_DISABLE": "1"}, ""),
        (log(nodes=1), {"GROUP_WORLD_SIZE": "2"}, ""),
        ("NCCL INFO Using network Socket\n", {"GROUP_WORLD_SIZE": "2"}, "no-library"),
        ("NCCL INFO Using network Socket\n", {"GROUP_WORLD_SIZE": "1"}, ""),
    ],
)
def test_the_cause(text, environ, cause, root):
    assert why_sockets(text, environ, root) == cause


def test_a_container_without_the_device_files(root):
    (root / "dev/infiniband/uverbs0").unlink()
    assert why_sockets(log(), LOADS, root) == "no-device-files"


@pytest.mark.parametrize("port", [{"state": "1: DOWN"}, {"link_layer": "Ethernet"}])
def test_a_host_without_working_infiniband_has_no_choice(port, root):
    write_port(root, **port)
    assert why_sockets(log(), {}, root) == "none"


def findings(*causes):
    return socket_findings([ProbeState(n, host=f"h{n}", why_sockets=cause) for n, cause in enumerate(causes)])


def test_the_warning_gives_each_hosts_cause():
    (finding,) = findings("disabled", "no-library", "disabled")
    assert (finding.code, finding.severity, finding.ranks) == ("nccl-uses-sockets", "warning", (0, 1, 2))
    assert "On h[0,2], NCCL_IB_DISABLE=1 is set.\nOn h1, libibverbs cannot be loaded." in finding.message


def test_one_host_without_infiniband_makes_sockets_right():
    assert findings("disabled", "none") == findings("", "") == []
