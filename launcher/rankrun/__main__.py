"""`python -m rankrun`."""

import os
import sys

# `python -m` puts the working directory first, where a user's `copy.py` would shadow the standard library's.
if sys.path[:1] == [os.getcwd()]:
    del sys.path[0]

from rankrun.cli.main import main

main()
