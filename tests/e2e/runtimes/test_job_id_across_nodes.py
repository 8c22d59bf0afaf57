"""RANKRUN_JOB_ID in real ranks."""

PRINT = "--no-preflight --no-python printenv RANKRUN_JOB_ID RANKRUN_RUN_ID"


def test_one_nodes_id_serves_all_and_without_any_it_is_the_runs(lab):
    nodes = lab.nodes(PRINT, PRINT, env=[{}, {"RANKRUN_JOB_ID": "exp-7"}])
    assert [node.ends().out.split()[0] for node in nodes] == ["exp-7"] * 2
    job = lab.run(f"--requeue {PRINT}")
    assert job.out.split() == [job.report["run"]["job_id"]] * 2
    assert "--requeue has no effect: this is not a SLURM job" in job.err
