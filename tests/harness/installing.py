"""rankrun as a user gets it: built into a wheel, and installed outside the checkout."""

import subprocess
import sys

from harness import ROOT


def install_wheel(lab):
    """Installs into `env` in the lab's directory, with the packages of its Python. Returns the command."""
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", lab.folder]
    subprocess.run(build, cwd=ROOT, check=True)
    subprocess.run([lab.python, "-m", "venv", "--without-pip", lab.folder / "env"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", lab.folder / "env/bin/python"]
    subprocess.run([*pip, "install", "-q", "--no-index", "--no-deps", *lab.folder.glob("*.whl")], check=True)
    # This lends it the dependencies, but not the editable install, which is a .pth file there.
    theirs = subprocess.check_output(
        [lab.python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    )
    (packages,) = lab.folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_bytes(theirs)
    return (lab.folder / "env/bin/rankrun",)
