"""A child of the rank forces its error stream to disk, and a shell opens that stream anew."""

import subprocess
import sys

subprocess.run([sys.executable, "-c", "import os; os.fdatasync(2)"], check=True)
subprocess.run("echo saved > /dev/stderr", shell=True, check=True)
print("OK!")
