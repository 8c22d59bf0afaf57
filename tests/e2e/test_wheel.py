from harness import CASES
from harness.installing import install_wheel


def test_the_wheel_works_outside_the_checkout(lab):
    command = install_wheel(lab)
    job = lab.run(f"--nproc-per-node 2 {CASES}/healthy/train_ddp.py", command=command)
    assert job.report["checks"]["symmetry"] == job.report["checks"]["reachability"] == "pass"
    lab.script("import rankrun; raise LookupError(rankrun.__file__)")
    failure = lab.run("job.py", command=command, exits=1).cause
    assert failure["code"] == "rank-raised"
    assert f"LookupError: {lab.folder}/env/lib/" in failure["message"]
