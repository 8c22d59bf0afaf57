"""Lets a process in a batch script hear the signals that SLURM sends only to the job's steps.

Unless it has the prefix B:, sbatch's --signal reaches only the tasks of srun. So one idle task listens.
"""

import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping

from rankrun_preflight.guard import quote

# It prints the number of each signal, and exits when its input closes.
_LISTENER = """
import os, signal, sys
for number in sys.argv[1:]:
    signal.signal(int(number), lambda signum, _: os.write(1, b"%d\\n" % signum))
sys.stdin.read()
"""
# srun would take the job's other variables as requests for tasks and GPUs.
_KEPT_VARIABLES = ("SLURM_JOB_ID", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_EXIT_SECONDS = 2


class ListeningStep:
    """Calls `on_signal` for each signal, and `on_failure` if the step ends early. Both run in a thread."""

    def __init__(
        self,
        environ: Mapping[str, str],
        signums: Iterable[int],
        on_signal: Callable[[int], None],
        on_failure: Callable[[str], None],
    ) -> None:
        argv = ["srun", "--job-name=rankrun-signals", "--nodes=1", "--ntasks=1", "--cpus-per-task=1"]
        argv += ["--gres=none", "--mem=0", "--mpi=none", "--export=ALL"]
        if node := environ.get("SLURMD_NODENAME"):
            argv.append(f"--nodelist={node}")
        environment = {
            name: value
            for name, value in environ.items()
            if name in _KEPT_VARIABLES or not name.startswith(("SLURM_", "SRUN_"))
        }
        self._is_closing = False
        self._process = subprocess.Popen(
            [*argv, sys.executable, "-I", "-S", "-c", _LISTENER, *map(str, signums)],
            env={**environment, "SLURM_OVERLAP": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, args=(on_signal, on_failure), daemon=True)
        self._reader.start()

    def close(self) -> None:
        self._is_closing = True
        if self._process.stdin:
            self._process.stdin.close()
        self._reader.join(_EXIT_SECONDS)
        self._process.kill()

    def _read(self, on_signal: Callable[[int], None], on_failure: Callable[[str], None]) -> None:
        last_line = ""
        for line in self._process.stdout or ():
            if line.strip().isdecimal():
                on_signal(int(line))
            else:
                last_line = line
        if not self._is_closing:
            on_failure(quote(last_line) or "its srun ended")
