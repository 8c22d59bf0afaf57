from harness.hardware import DUMP, dumped


def test_a_finding_names_the_ranks_place(lab, hardware):
    hardware.trn1(devices=4)
    lab.script("sys.exit(3) if rank == 5 else idle()")
    job = lab.run(
        "--no-preflight --runtime neuron --nproc 8 job.py --tensor_parallel_size 2 --pp-degree=2", exits=3
    )
    assert "rank 5 is tp 1, pp 1, dp 0" in job.cause["message"]


def test_the_root_is_at_the_address_that_the_other_hosts_used(lab, hosts):
    addresses = ("localhost", hosts.names[0])
    meeting = "--no-preflight --runtime neuron --nnodes 2"
    for node in [
        hosts.start(lab, n, f"{meeting} --node-rank {n} --master-addr {addresses[n]} {DUMP}")
        for n in range(2)
    ]:
        node.ends()
    assert {environ["NEURON_RT_ROOT_COMM_ID"] for environ in dumped(lab, 2)} == {f"{hosts.names[0]}:62182"}
