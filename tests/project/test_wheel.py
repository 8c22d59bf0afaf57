import subprocess
import sys
import sysconfig

from harness import CASES, ROOT


def test_the_wheel_works_outside_the_checkout(lab):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", lab.folder], cwd=ROOT, check=True
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", lab.folder / "env"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", lab.folder / "env/bin/python"]
    subprocess.run([*pip, "install", "-q", "--no-index", "--no-deps", *lab.folder.glob("*.whl")], check=True)
    # This lends it our dependencies, but not the editable install, which is a .pth file there.
    (packages,) = lab.folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    command = (lab.folder / "env/bin/rankrun",)
    job = lab.run(f"--nproc-per-node 2 {CASES}/healthy/train_ddp.py", command=command)
    assert job.report["checks"]["symmetry"] == job.report["checks"]["reachability"] == "pass"
    lab.script("import rankrun; raise LookupError(rankrun.__file__)")
    failure = lab.run("job.py", command=command, exits=1).cause
    assert failure["code"] == "rank-raised"
    assert f"LookupError: {packages}" in failure["message"]
