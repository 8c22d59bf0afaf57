from harness.hardware import DUMP, dumped

LEAKED = {
    "WORLD_SIZE": "8",
    "NEURON_PJRT_PROCESSES_NUM_DEVICES": "1,1,1,1,1,1,1,1",
    "NEURON_RT_ROOT_COMM_ID": "localhost:62182",
    "NEURONCORE_NUM_DEVICES": "8",
}


def test_a_leaked_world_is_dropped_and_named(lab):
    job = lab.run(DUMP, env=LEAKED)
    assert {name: value for name, value in dumped(lab, 1)[0].items() if name in LEAKED} == {"WORLD_SIZE": "1"}
    assert all(name in job.err.splitlines()[0] for name in LEAKED)


def test_one_that_is_named_is_kept(lab):
    lab.run(f"--env NEURONCORE_NUM_DEVICES {DUMP}", env=LEAKED)
    assert dumped(lab, 1)[0]["NEURONCORE_NUM_DEVICES"] == "8"


def test_variables_that_fit_the_job_are_left_in_silence(lab):
    pod = {"WORLD_SIZE": "4", "MASTER_PORT": "1", "NEURON_RT_ROOT_COMM_ID": "a:1", "NODE_RANK": "1"}
    for node in lab.nodes(*[f"--nproc 2 {DUMP}"] * 2, env=[{**pod, "RANK": rank} for rank in "01"]):
        assert "stale" not in node.ends().err
    assert dumped(lab, 1)[0]["NEURON_RT_ROOT_COMM_ID"] == "a:1"


def test_the_ranks_that_pyxis_copies_from_slurm_are_replaced_in_silence(lab):
    job = lab.run(DUMP, env={"RANK": "3", "SLURM_PROCID": "3", "LOCAL_RANK": "1", "SLURM_LOCALID": "1"})
    assert ("stale" in job.err, dumped(lab, 1)[0]["LOCAL_RANK"]) == (False, "0")
