"""Runs public bugs of jobs that exit with 0 and are wrong, and prints the warnings that each gets.

python benchmarks/silent.py
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from rankrun_preflight.codes import codes_of

CASES = Path(__file__).parents[1] / "tests/cases/silent"


def warnings_of(case, directory):
    header = dict(re.findall(r"(ranks|nodes)=(\d+)", case.read_text().partition(": ")[0]))
    nodes = int(header.get("nodes", 1))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = f"--no-preflight --nproc {int(header['ranks']) // nodes} --nnodes {nodes} --master-port {port}"
    contained = {"GLOO_SOCKET_IFNAME": "lo", "JAX_PLATFORMS": "cpu", "RANKRUN_STATE_DIR": directory}
    launchers = [
        subprocess.Popen(
            [sys.executable, "-m", "rankrun", *options.split(), f"--node-rank={node}", case],
            env={**os.environ, **contained},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for node in range(nodes)
    ]
    said = "".join(launcher.communicate()[1] for launcher in launchers)
    if any(launcher.returncode for launcher in launchers):
        sys.exit(said)
    return [code for code in codes_of("results") if f"[{code}]" in said]


if __name__ == "__main__":
    found = {}
    for case in sorted(CASES.glob("*.py")):
        with tempfile.TemporaryDirectory() as directory:
            found[case] = warnings_of(case, directory)
        print(f"{case.stem:28}{', '.join(found[case]) or 'missed'}", flush=True)
    print(f"{sum(map(bool, found.values()))} of {len(found)}")
