"""RANKRUN_DEBUG=1 on hosts that are started through ssh."""

import re


def test_it_reaches_the_driver_from_each_host(lab, ssh):
    secret = lab.environ["API_TOKEN"] = "opensesame"
    lab.write("torch/__init__.py", "import os; raise ImportError(os.environ['API_TOKEN'])")
    lab.script("if False: import torch")
    job = ssh.start(
        lab, 0, f"{ssh.all} --env API_TOKEN job.py", "RANKRUN_DEBUG=1", f"API_TOKEN={secret}"
    ).ends()
    for host in ssh.names[1:]:
        assert re.search(rf"\[{host}:\d+\] the probe server: .*ImportError: <secret ", job.err)
    assert secret not in job.err
