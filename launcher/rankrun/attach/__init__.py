"""`rankrun attach`: diagnoses a job that is already running, from outside its processes.

`jobs` finds the ranks in /proc, `sampling` reads their stacks with `pyspy`, `numbering` tells which rank each
is, `verdict` compares them, and `answer` puts that together. Nothing here signals or pauses a rank.
"""
