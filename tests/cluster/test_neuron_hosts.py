"""The Neuron runtime's environment variables across real hosts."""

from harness.hardware import DUMP, dumped


def test_the_root_communicator_is_at_the_address_that_the_other_hosts_used(lab, hosts):
    addresses = ("localhost", hosts.names[0])
    options = "--no-preflight --runtime neuron --nnodes 2"
    for node in [
        hosts.start(lab, n, f"{options} --node-rank {n} --master-addr {addresses[n]} {DUMP}")
        for n in range(2)
    ]:
        node.ends()
    assert {environ["NEURON_RT_ROOT_COMM_ID"] for environ in dumped(lab, 2)} == {f"{hosts.names[0]}:62182"}
