import os
import sys

# `python -m` puts the working folder first, where a user's `copy.py` would replace the library's.
if sys.path[:1] == [os.getcwd()]:
    del sys.path[0]

from rankrun.cli.main import main

main()
