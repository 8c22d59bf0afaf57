"""--shared-dir on real mounts."""

import os
import subprocess

from harness import require
from harness.launching import RANKRUN


def test_a_full_disk_is_refused(lab):
    require(os.geteuid() == 0, "mounting needs root")
    lab.script("")
    (lab.folder / "disk").mkdir()
    fill = 'mount -t tmpfs -o size=1m none disk; fallocate -l 1M disk/a; "$@"; s=$?; ls -A disk; exit $s'
    job = lab.run(
        "--shared-dir disk job.py", exits=78, command=("unshare", "-m", "sh", "-c", fill, "-", *RANKRUN)
    )
    assert (job.cause["code"], job.out) == ("folder-full", "a\n")


def test_a_directory_that_one_real_host_does_not_share(lab, hosts):
    lab.script("")
    (lab.folder / "data").mkdir()
    for number, target in ((1, lab.folder / "data"), (2, "/dev/shm"), (3, lab.folder / "data")):
        subprocess.run(hosts.on(number, "ln", "-s", str(target), "/run/data"), check=True)
    meeting = f"--nnodes 3 --master-addr {hosts.address(1)} --shared-dir /run/data"
    nodes = [hosts.start(lab, n + 1, f"{meeting} --node-rank {n} {lab.folder}/job.py") for n in range(3)]
    for node in nodes:
        assert (node.ends(78).cause["code"], node.cause["hosts"]) == ("folder-not-shared", [hosts.names[2]])
    assert list(lab.folder.rglob(".rankrun-*")) == []
