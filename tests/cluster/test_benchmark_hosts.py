"""`rankrun check --benchmark` on real hosts, one of which has a slow link."""

import subprocess


def test_a_slow_host_is_told_from_its_partners(lab, ssh):
    shaping = "tc qdisc add dev eth0 root tbf rate 100mbit burst 64kb latency 50ms"
    subprocess.run(ssh.on(2, *shaping.split()), check=True)
    job = ssh.start(lab, 0, f"check --benchmark {ssh.all}").ends()
    assert [(each["code"], each["hosts"]) for each in job.report["findings"]] == [
        ("network-slow", [ssh.names[2]])
    ]
    pairs = [each for each in job.report["benchmark"]["all_reduce"] if each["scope"] == "between"]
    assert [each["outlier"] for each in pairs] == [True, False, True]
    assert job.err.count("bus bandwidth") == 1
