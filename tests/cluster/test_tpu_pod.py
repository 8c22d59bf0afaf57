"""Workers with a TPU in sysfs, a mock of the metadata server, and a gcloud that forwards to the real sshd."""

import signal
import subprocess
import sys

import pytest

from harness import eventually

METADATA = """
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
    workers = sys.argv[1:]
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            text = {
                "tpu-env": f"WORKER_ID: '{workers.index(self.client_address[0])}'\\n",
                "worker-network-endpoints": ",".join(f"w:1:{address}" for address in workers),
            }[self.path.rpartition("/")[2]]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())
    server = ThreadingHTTPServer(("", 8080), Handler)
    touch("serving")
    server.serve_forever()
"""
GCLOUD = """
    #!{python}
    import json, subprocess, sys, time
    workers, words = {workers}, sys.argv[1:]
    is_alpha = words[0] == "alpha" and words.pop(0)
    options = [word[2:].partition("=")[::2] for word in words if word.startswith("--")]
    if words[:3] != ["compute", "tpus", "tpu-vm"] or words[4] != "pod" or ("zone", "z1") not in options:
        sys.exit("ERROR: NOT_FOUND")
    flags, given = [value for name, value in options if name == "ssh-flag"], dict(options)
    if "tunnel-through-iap" in given and not (is_alpha and words[3] == "ssh"):
        sys.exit("ERROR: unrecognized arguments: --tunnel-through-iap")
    if words[3] == "describe":
        endpoints = [dict(ipAddress=each) for ip in workers for each in (ip, "192.0.2.1")]
        print(json.dumps(dict(state="READY", networkConfigs=[dict(), dict()], networkEndpoints=endpoints)))
        sys.exit()
    open("routes", "a").write(" ".join(given.keys() & ["internal-ip", "tunnel-through-iap"]) + "\\n")
    for attempt in range(10):
        print("SSH: Attempting to connect to worker", given["worker"], file=sys.stderr, flush=True)
        if (code := subprocess.call(["ssh", *flags, workers[int(given["worker"])], given["command"]])) != 255:
            sys.exit(code)
        print("Retrying: SSH command error: exit code 255", file=sys.stderr, flush=True)
        time.sleep(5)
"""


@pytest.fixture
def pod(lab, ssh, tpu):
    """Returns the variables of a worker. Worker 0 is host 3, so that order cannot come from names."""
    workers = [ssh.address(number) for number in (3, 1, 2)]
    tpu("v4")
    for number in (1, 2, 3):
        subprocess.run(
            ssh.on(number, "mount", "--bind", lab.folder / "pci", "/sys/bus/pci/devices"), check=True
        )
    lab.script(METADATA, "metadata.py")
    lab.start("metadata.py", *workers, command=ssh.on(0, sys.executable))
    lab.wait_for("serving")
    lab.write("bin/gcloud", GCLOUD.format(python=sys.executable, workers=workers), executable=True)
    return (f"GCE_METADATA_IP={ssh.address(0)}:8080", "TPU_SKIP_MDS_QUERY=", "JAX_PLATFORMS=cpu")


def test_from_a_laptop_a_job_trains(lab, ssh, pod, training):
    words = f"--tpu pod --zone z1 --remote-python {sys.executable} job.py"
    training(ssh.start(lab, 0, words, f"PATH={lab.folder}/bin:/usr/bin:/bin", "JAX_PLATFORMS=cpu"))


def test_a_tpu_that_gcloud_does_not_know(lab, ssh, pod):
    job = ssh.start(lab, 0, "--tpu other --zone z1 job.py", f"PATH={lab.folder}/bin:/usr/bin:/bin")
    assert job.ends(2).err == "rankrun: --tpu: gcloud cannot describe other: ERROR: NOT_FOUND\n"


def test_workers_find_each_other(lab, ssh, pod):
    workers = [
        ssh.start(lab, number, "--no-python sh -c 'echo $RANK/$WORLD_SIZE'", *pod) for number in (1, 2, 3)
    ]
    assert [worker.ends().out for worker in workers] == ["1/3\n", "2/3\n", "0/3\n"]


@pytest.mark.parametrize("alone", [3, 1], ids=["worker 0", "another"])
def test_a_start_on_one_worker_says_which_are_missing(lab, ssh, pod, alone):
    cause = ssh.start(lab, alone, "--join-timeout 1 --no-python true", *pod).ends(75).cause
    assert ("10.77.0.[11-12]" if alone == 3 else "10.77.0.[12-13]") in cause["message"]
    assert "--worker=all" in cause["fix"]
    assert "TPU_PROCESS_BOUNDS=1,1,1" in cause["fix"]


@pytest.mark.parametrize("route", ["internal-ip", "tunnel-through-iap"])
def test_gcloud_is_told_the_route(lab, ssh, pod, route):
    words = f"--tpu pod --zone z1 --{route} --remote-python {sys.executable} --no-python true"
    ssh.start(lab, 0, words, f"PATH={lab.folder}/bin:/usr/bin:/bin").ends()
    assert (lab.folder / "routes").read_text() == f"{route}\n" * 3


def test_gcloud_may_not_reconnect_in_the_middle_of_a_job(lab, ssh, pod):
    lab.script("idle()")
    words = f"--tpu pod --zone z1 --remote-python {sys.executable} job.py"
    job = ssh.start(lab, 0, words, f"PATH={lab.folder}/bin:/usr/bin:/bin")
    lab.wait_until_idle(3)
    ssh.signal(2, "sshd: root@", signal.SIGKILL)
    assert job.ends(75).cause["code"] == "host-lost"
    eventually(lambda: not [each for each in ssh.leftovers() if "metadata.py" not in each], ssh.leftovers)


def test_gclouds_retries_at_the_start_are_shown_once(lab, ssh, pod):
    refusal = "Permission denied (publickey).\\nRetrying: SSH command error: exit code 255\\n"
    gcloud = lab.folder / "bin/gcloud"
    lab.write("slow/gcloud", f'#!/bin/sh\nprintf "{refusal * 2}" >&2\nexec {gcloud} "$@"\n', executable=True)
    words = f"--tpu pod --zone z1 --remote-python {sys.executable} --no-python true"
    job = ssh.start(lab, 0, words, f"PATH={lab.folder}/slow:/usr/bin:/bin").ends()
    assert job.err.count("gcloud tries worker 1 again: Permission denied") == 1
