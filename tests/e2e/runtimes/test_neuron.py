def test_a_finding_names_the_ranks_parallel_coordinates(lab, hardware):
    hardware.trn1(devices=4)
    lab.script("sys.exit(3) if rank == 5 else idle()")
    job = lab.run(
        "--no-preflight --runtime neuron --nproc 8 job.py --tensor_parallel_size 2 --pp-degree=2", exits=3
    )
    assert "rank 5 is tp 1, pp 1, dp 0" in job.cause["message"]
