"""The script that each rank of a test runs. It takes on the `sys.path` of pytest's process first."""

import json
import os
import sys
from pathlib import Path


def main() -> None:
    directory = Path(os.environ.pop("RANKRUN_TEST_DIRECTORY"))
    test = json.loads((directory / "test").read_text())
    sys.path[:], sys.argv[:] = test["sys_path"], test["sys_argv"]
    os.chdir(test["invocation_dir"])
    from rankrun.pytest_plugin.rank import run

    run(directory, test)


if __name__ == "__main__":
    main()
