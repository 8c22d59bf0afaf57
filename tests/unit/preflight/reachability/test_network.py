"""How NCCL's interface and gRPC's proxy follow from the environment."""

import pytest

from rankrun_preflight.reachability.network import Interface, nccl_candidates, proxy_findings


@pytest.mark.parametrize(
    ("rule", "present", "chosen"),
    [
        ("", "lo docker0 eth0 ib0", "ib0"),
        ("", "lo docker0 virbr0 eth0 eth1", "eth0 eth1"),
        ("", "lo docker0", "docker0"),
        ("eth1,ens", "eth0 eth1 eth10 ens5", "eth1 eth10 ens5"),
        ("=eth1", "eth1 eth10", "eth1"),
        ("^lo,eth", "lo eth0 ens5", "ens5"),
        ("^=eth1", "eth1 eth10", "eth10"),
        ("bond", "lo eth0", ""),
    ],
)
def test_nccls_choice(rule, present, chosen):
    interfaces = [Interface(name, "192.0.2.1") for name in present.split()]
    assert [
        found.name for found in nccl_candidates({"NCCL_SOCKET_IFNAME": rule}, interfaces)
    ] == chosen.split()


@pytest.mark.parametrize(
    ("host", "environ", "warned"),
    [
        ("a.lab", {"https_proxy": "secret"}, True),
        ("a.lab", {"HTTPS_PROXY": "secret", "ftp_proxy": "secret"}, False),
        ("a.lab", {"http_proxy": "secret", "no_proxy": "localhost, .lab"}, False),
        ("a.lab", {"http_proxy": "secret", "no_proxy": ".lab", "no_grpc_proxy": "b.lab"}, True),
        ("192.0.2.1", {"grpc_proxy": "secret", "no_proxy": "192.0.2.0/24"}, False),
        ("", {"http_proxy": "secret", "no_proxy": "localhost"}, True),
        ("", {"http_proxy": "secret", "no_proxy": ".lab"}, False),
    ],
)
def test_a_proxy_in_the_way(host, environ, warned):
    findings = proxy_findings({**environ, "JAX_COORDINATOR_ADDRESS": host and f"{host}:1"})
    assert len(findings) == warned
    assert "secret" not in str(findings)
