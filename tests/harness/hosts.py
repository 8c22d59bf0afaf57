"""Real hosts made of network namespaces (see testbed.sh), with no route out."""

import os
import shutil
import subprocess
from pathlib import Path

from harness import require
from harness.launching import RANKRUN

_SCRIPT = str(Path(__file__).with_name("testbed.sh"))


class Hosts:
    def __init__(self, folder, *services):
        require(os.geteuid() == 0, "network namespaces need root")
        require(shutil.which("ip") and shutil.which("nft"), "needs iproute2 and nftables")
        prefix = (
            "t" + "".join(chr(ord("a") + int(digit)) for digit in str(os.getpid())) + "".join(services)[:2]
        )
        self.names = [f"{prefix}{number}" for number in range(3)]
        self._command = (
            "env",
            f"TESTBED_PREFIX={prefix}",
            "TESTBED_HOSTS=2",
            f"TESTBED_DIR={folder}",
            _SCRIPT,
        )
        self.folder, self._services = folder, services

    def __enter__(self):
        try:
            subprocess.run([*self._command, "up", *self._services], check=True)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        subprocess.run([*self._command, "down"], check=True)

    def on(self, number, *argv):
        return (*self._command, "exec", self.names[number], *argv)

    def start(self, lab, number, words, *variables):
        """The hosts clear the environment, so the report is named on the command line."""
        keep_report = (
            "bash",
            "-c",
            'exec "${@:1:6}" "$7" env "RANKRUN_REPORT=$RANKRUN_REPORT" "${@:8}"',
            "-",
        )
        return lab.start(words, command=(*keep_report, *self.on(number, *variables, *RANKRUN)))

    def drop(self, number, rule):
        chain = "add chain inet f in { type filter hook input priority 0; }"
        subprocess.run(
            self.on(number, "nft", f"add table inet f; {chain}; add rule inet f in {rule} drop"), check=True
        )
